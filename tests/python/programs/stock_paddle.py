"""A script for Paddle's launcher, with nothing of ours."""

import paddle
from cues import write_final
from paddle import distributed as dist

dist.init_parallel_env()
paddle.seed(dist.get_rank())
model = paddle.DataParallel(paddle.nn.Linear(3, 1))
model(paddle.full([1, 3], dist.get_rank() + 1.0)).sum().backward()
weight = model.parameters()[0]
write_final(size=dist.get_world_size(), weight=weight.tolist(), gradient=weight.grad.tolist())
dist.barrier()
