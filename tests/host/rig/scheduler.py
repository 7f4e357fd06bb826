"""In place of the host's scheduler: a test says which tokens of which requests make each batch."""

from .request import Request


class Scheduler:
    def __init__(self, cache, capacity):
        self.cache, self.capacity = cache, capacity
        self._requests = {}

    def admit(self, request_id):
        taken = {request.py_seq_slot for request in self._requests.values()}
        if len(taken) == self.capacity:
            raise RuntimeError(f"max_batch_size is {len(taken)}: free a request first")
        self._requests[request_id] = Request(request_id, min(set(range(len(taken) + 1)) - taken))
        return self._requests[request_id]

    def schedule(self, batch, as_context):
        """One token for a known request is generation, unless it is in `as_context`."""
        from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests

        scheduled = ScheduledRequests()
        for request_id, tokens in batch.items():
            request = self._requests.get(request_id) or self.admit(request_id)
            is_context = not request.tokens or len(tokens) > 1 or request_id in as_context
            request.context_current_position, request.context_chunk_size = len(request.tokens), len(tokens)
            request.tokens.extend(int(token) for token in tokens)
            if is_context:
                request.py_prompt_len = len(request.tokens)
            (scheduled.context_requests if is_context else scheduled.generation_requests).append(request)

        self.cache.prepare_resources(scheduled)
        for request in scheduled.all_requests():
            self.cache.impl.reserve(request.py_request_id, len(request.tokens))
        return scheduled

    def free(self, request_id):
        request = self._requests.pop(request_id)
        self.cache.free_resources(request)
        return request
