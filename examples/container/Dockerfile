# NVIDIA's TensorRT-LLM image with this package and Humming added. deploy.sh builds it, with no network.
# It has not been built or run in a container.
ARG TRTLLM=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM}

COPY *.whl /tmp/wheels/
# --no-deps leaves the image's torch and Transformers alone. Never add --target: Python runs the
# start-up hook only from site-packages, and the workers get the extension through that hook.
RUN python3 -m pip install --no-index --no-deps /tmp/wheels/*.whl
