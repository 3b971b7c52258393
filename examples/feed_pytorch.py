"""Feed projections to a PyTorch model without copying them: the engine writes into the model's input tensor."""

import numpy as np
import torch

import persist

BATCH_SIZE = 256
MATRIX_COUNT = 64

rng = np.random.default_rng(0)
torch.manual_seed(0)

with persist.Engine(rng.normal(size=(MATRIX_COUNT, 3, 3)), dtype="float32") as engine:
    device = "cuda" if torch.cuda.is_available() and engine.stats()["backend"] != "cpu" else "cpu"
    features = torch.empty((BATCH_SIZE, MATRIX_COUNT, 3), device=device)
    out = features if device == "cuda" else features.numpy()  # the array shares the tensor's memory

    # Learn whether a particle is inside the unit sphere.
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.ReLU(), torch.nn.Linear(3 * MATRIX_COUNT, 1)).to(
        device
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        particles = rng.uniform(-1, 1, (BATCH_SIZE, 3))
        labels = torch.tensor(np.linalg.norm(particles, axis=1) < 1, device=device)
        engine.project(particles, out=out)  # first waits for the previous step, which reads `features`
        logits = model(features)[:, 0]
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).backward()
        optimizer.step()

    print(f"accuracy on {device}: {((logits > 0) == labels).float().mean():.2f}")
