#!/usr/bin/env bash
# Serve a checkpoint in NVIDIA's TensorRT-LLM container. This has not been run in a container.
#
#   deploy.sh build WHEEL_FOLDER
#   [GPUS=2] [PORT=8000] [CONFIG=opts.yaml] deploy.sh serve MODEL_FOLDER [trtllm-serve flags]
#
# TRTLLM is the tag of NVIDIA's image, for both.
set -euo pipefail

TRTLLM=${TRTLLM:-1.2.1}
GPUS=${GPUS:-1}
IMAGE=trtllm-qwen35:$TRTLLM

fail() { echo "deploy.sh: $1" >&2; exit 2; }

build() {
    local wheels=("$1"/trtllm_qwen35-*.whl)
    [[ ${#wheels[@]} == 1 && -f ${wheels[0]} ]] ||
        fail "$1 must hold one wheel of this package: pip wheel --no-deps -w $1 ."
    compgen -G "$1/humming_kernels-*.whl" >/dev/null ||
        echo "deploy.sh: without Humming, weight-only exports are dequantized:" \
            "pip wheel --no-deps -w $1 gguf humming-kernels tabulate" >&2
    exec docker build --network none --build-arg "TRTLLM=$TRTLLM" --tag "$IMAGE" \
        --file "$(dirname "$0")/Dockerfile" "$1"
}

serve() {
    [[ -f $1/config.json ]] || fail "$1 has no config.json: pass a checkpoint folder"
    local docker=(--rm --init --gpus all --ipc host --ulimit memlock=-1 --ulimit stack=67108864
        --publish "127.0.0.1:${PORT:-8000}:8000" --env HF_HUB_OFFLINE=1
        --volume "$(realpath "$1"):/model:ro" --volume trtllm-qwen35-kernels:/root/.humming)
    local mpirun=(mpirun --allow-run-as-root -n "$GPUS")
    local flags=(--host 0.0.0.0 --port 8000 --tp_size "$GPUS")
    shift

    if [[ -n ${CONFIG:-} ]]; then
        [[ -f $CONFIG ]] || fail "CONFIG=$CONFIG is not a file"
        docker+=(--volume "$(realpath "$CONFIG"):/options.yaml:ro")
        flags+=(--extra_llm_api_options /options.yaml)
    fi

    # trtllm-llmapi-launch runs the command on rank 0 only, so a switch that the command sets never
    # reaches the workers. mpirun has to export it to every rank.
    for flag in "$@"; do
        case $flag in --w4a4 | --vision | --force)
            fail "$flag would miss the workers: set TRTLLM_QWEN35_$(tr '[:lower:]' '[:upper:]' <<<"${flag#--}")=1" ;;
            --no_humming) fail "$flag would miss the workers: set TRTLLM_QWEN35_HUMMING=0" ;;
        esac
    done
    for switch in TRTLLM_QWEN35 TRTLLM_QWEN35_W4A4 TRTLLM_QWEN35_VISION TRTLLM_QWEN35_FORCE \
        TRTLLM_QWEN35_HUMMING; do
        if [[ -n ${!switch:-} ]]; then
            docker+=(--env "$switch=${!switch}")
            mpirun+=(-x "$switch")
        fi
    done

    exec docker run "${docker[@]}" "$IMAGE" \
        "${mpirun[@]}" trtllm-llmapi-launch trtllm-qwen35 serve /model "${flags[@]}" "$@"
}

case ${1:-} in
    build | serve) "$1" "${2:?name a folder}" "${@:3}" ;;
    *) fail "usage: deploy.sh build WHEEL_FOLDER | serve MODEL_FOLDER [trtllm-serve flags]" ;;
esac
