"""Usage: train.py DEVICE FOLDER

Trains a small model with two data loaders. It makes FOLDER/training once it is under way. After SIGTERM it finishes
its epoch, as trainers do, and saves FOLDER/checkpoint.pt.
"""

import signal
import sys
import threading
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    device, folder = sys.argv[1], Path(sys.argv[2])
    data = TensorDataset(torch.randn(4096, 64), torch.randn(4096, 1))
    loader = DataLoader(data, batch_size=64, num_workers=2, persistent_workers=True, pin_memory=device == "cuda")
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    while not stop.is_set():
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
        (folder / "training").touch()

    torch.save(model.state_dict(), folder / "draft.pt")
    model.load_state_dict(torch.load(folder / "draft.pt"))
    (folder / "draft.pt").rename(folder / "checkpoint.pt")


if __name__ == "__main__":
    main()
