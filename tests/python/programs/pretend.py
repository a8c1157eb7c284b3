"""Has an adapter take its framework's CPU tensors for a GPU's, since no framework runs on the
driver's double. The library is then on a GPU, and the framework's own GPU calls stay untried."""

import os
from types import SimpleNamespace


def stand_in_for_cuda(torch, gpu):
    """The adapter's own code runs, on a stand-in generator and one stream that is always done."""
    event = SimpleNamespace(query=lambda: True)
    stream = SimpleNamespace(cuda_stream=0, record_event=lambda: event)
    runtime = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    torch.cuda.current_stream = lambda device: stream
    torch.cuda.cudart = lambda: runtime
    torch.cuda.default_generators = {gpu: torch.Generator()}


def pretend(kit):
    gpu = int(os.environ["PACELINE_GPU"])
    real = kit.api.Job._framework_class

    class Pretender(real):
        def gpu_of(self, tensor):
            return gpu

        def empty(self, dtype, shape, gpu=None):
            return real().empty(dtype, shape)

    class PaddlePretender(Pretender):
        def stream(self):
            return 0

        def seed(self, seed):
            real().seed(seed)

        def generator(self):
            return real().generator()

    if kit.name == "torch":
        stand_in_for_cuda(kit.core, gpu)
    kit.api.Job._framework_class = Pretender if kit.name == "torch" else PaddlePretender
    kit.api.device = lambda: "cpu"
