import torch

from gradsurgery import ReconciledOptimizer

x = torch.zeros(2, requires_grad=True)
opt = ReconciledOptimizer(torch.optim.Adam([x]), rule="symmetric")
for _name, direction in opt.grouped({"near": [1.0, 0.0], "far": [-1.0, 1.0]}):
    (x @ torch.tensor(direction)).backward()  # each turn's gradient is one group
print(x.grad)  # tensor([0.5000, 1.5000]), where plain accumulation gives [0, 1]
opt.step()
