"""Makes a SageMaker Debugger trial with smdebug's PyTorch hook. Run it in smdebug's own environment:

    make .venv-smdebug/.ready
    .venv-smdebug/bin/python examples/smdebug_trial.py FOLDER [VALUES.npz]

With a second argument, it also reads the trial back with smdebug and saves what it finds there.
"""

import os
import sys

# smdebug imports boto3, which would look for credentials on the network.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(AWS_ACCESS_KEY_ID="unused", AWS_SECRET_ACCESS_KEY="unused")

import numpy as np
import smdebug.pytorch as smd
import torch
from smdebug.trials import create_trial
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.relu = nn.ReLU()
        self.fc = nn.Linear(4 * 6 * 6, 2)

    def forward(self, x):
        return self.fc(self.relu(self.conv(x)).flatten(1))


def train(folder):
    torch.manual_seed(0)
    model, criterion = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = smd.Hook(folder, save_all=True, save_config=smd.SaveConfig(save_interval=5), export_tensorboard=False)
    hook.register_module(model)
    hook.register_loss(criterion)
    for step in range(16):
        images = torch.randn(8, 1, 8, 8)
        labels = torch.randint(2, (8,))
        images[labels == 1, :, 2:6, 3:5] += 2  # A bright bar, or none.
        hook.set_mode(smd.modes.TRAIN)
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()
        if step == 10:
            hook.set_mode(smd.modes.EVAL)
            with torch.no_grad():
                criterion(model(images), labels)
    hook.close()


def read_back(folder, target):
    trial = create_trial(folder)
    found = {}
    for name in trial.tensor_names():
        tensor = trial.tensor(name)
        for step in tensor.steps():
            mode = trial.mode(step).name.lower()
            for worker in tensor.workers(step):
                found[f"{name}|{step}|{mode}|{worker}"] = tensor.value(step, worker=worker)
    np.savez(target, **found)


if __name__ == "__main__":
    train(sys.argv[1])
    if len(sys.argv) > 2:
        read_back(*sys.argv[1:3])
