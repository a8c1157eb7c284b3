"""Has an adapter take its framework's CPU tensors for a GPU's, since no framework runs on the
driver's double. The library is then on a GPU, and the framework's own GPU calls stay untried."""

import os


def pretend(kit):
    gpu = int(os.environ["PACELINE_GPU"])
    real = kit.api.Job._framework_class

    class Pretender(real):
        def gpu_of(self, tensor):
            return gpu

        def stream(self):
            return 0

        def _on_cpu(self):
            return real()

        def empty(self, dtype, shape, gpu=None):
            return self._on_cpu().empty(dtype, shape)

        def seed(self, seed):
            self._on_cpu().seed(seed)

        def generator(self):
            return self._on_cpu().generator()

    kit.api.Job._framework_class = Pretender
    kit.api.device = lambda: "cpu"
