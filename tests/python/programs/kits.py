"""One spelling for both frameworks, so that a test or a program can run on either."""

import functools

import numpy as np


class TorchKit:
    name = "torch"

    def __init__(self):
        import torch

        import paceline.torch

        torch.set_num_threads(1)
        self.core, self.nn, self.api = torch, torch.nn, paceline.torch
        self.data, self.tensor, self.seed = torch.utils.data, torch.as_tensor, torch.manual_seed
        self.Module, self.BatchNorm = torch.nn.Module, torch.nn.BatchNorm1d

    def choose_device(self):
        device = self.api.device()
        if str(device) != "cpu":
            self.core.use_deterministic_algorithms(True)
        return device

    def sgd(self, parameters, lr=0.1, momentum=0):
        return self.core.optim.SGD(parameters, lr, momentum)

    def adam(self, parameters):
        """With a schedule, and what Job() takes of that."""
        optimizer = self.core.optim.Adam(parameters, 0.01)
        scheduler = self.core.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 40], 0.5)
        return optimizer, scheduler, scheduler

    def array(self, tensor):
        return tensor.detach().to_dense().double().cpu().numpy().copy()

    def gradient(self, parameter):
        return None if parameter.grad is None else self.array(parameter.grad)

    def is_sparse(self, gradient):
        return gradient.is_sparse

    def zero_grad(self, owner):
        owner.zero_grad()

    def set_gradient(self, parameter, values):
        parameter.grad = None if values is None else self.tensor(values).to(parameter.dtype)

    def clamp_unseen(self, tensor, limit):
        """Does not raise the tensor's version."""
        tensor.data.clamp_(-limit, limit)

    def clip_norm(self, parameters, limit):
        self.nn.utils.clip_grad_norm_(parameters, limit)

    def register_unsaved(self, module, name, tensor):
        module.register_buffer(name, tensor, persistent=False)

    def freeze(self, parameter, frozen=True):
        parameter.requires_grad = not frozen

    def statistics(self, norm):
        return self.array(norm.running_mean), self.array(norm.running_var)


class PaddleKit:
    name = "paddle"

    def __init__(self):
        import paddle

        import paceline.paddle

        self.core, self.nn, self.api = paddle, paddle.nn, paceline.paddle
        self.data, self.tensor, self.seed = paddle.io, paddle.to_tensor, paddle.seed
        self.Module, self.BatchNorm = paddle.nn.Layer, paddle.nn.BatchNorm1D

    def choose_device(self):
        self.core.set_device(self.api.device())
        return self.api.device()

    def sgd(self, parameters, lr=0.1, momentum=0):
        return self.core.optimizer.Momentum(lr, momentum, list(parameters))

    def adam(self, parameters):
        scheduler = self.core.optimizer.lr.MultiStepDecay(0.01, [2, 5, 40], 0.5)
        return self.core.optimizer.Adam(scheduler, parameters=list(parameters)), scheduler, None

    def array(self, tensor):
        return tensor.astype("float64").numpy()

    def gradient(self, parameter):
        gradient = parameter.grad
        if gradient is None or not gradient.is_selected_rows():
            return None if gradient is None else self.array(gradient)
        dense = np.zeros(parameter.shape)
        np.add.at(dense, gradient.rows(), gradient.numpy())
        return dense

    def is_sparse(self, gradient):
        return gradient.is_selected_rows()

    def zero_grad(self, owner):
        owner.clear_gradients() if isinstance(owner, self.Module) else owner.clear_grad()

    def set_gradient(self, parameter, values):
        parameter.clear_gradient(False)
        if values is not None:
            parameter._copy_gradient_from(self.tensor(values).astype(parameter.dtype))

    def clamp_unseen(self, tensor, limit):
        """Does not raise the tensor's version."""
        tensor.value().get_tensor().set(tensor.numpy().clip(-limit, limit), self.core.CPUPlace())

    def clip_norm(self, parameters, limit):
        self.nn.utils.clip_grad_norm_(parameters, limit)

    def register_unsaved(self, module, name, tensor):
        module.register_buffer(name, tensor, persistable=False)

    def freeze(self, parameter, frozen=True):
        parameter.stop_gradient = frozen

    def statistics(self, norm):
        return self.array(norm._mean), self.array(norm._variance)


@functools.cache
def kit_of(name):
    return {"torch": TorchKit, "paddle": PaddleKit}[name]()


def weights_of(kit, model):
    return {name: kit.array(value).tolist() for name, value in model.state_dict().items()}
