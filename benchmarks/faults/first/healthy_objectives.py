"""Healthy programs whose loss doesn't fall towards zero as a classifier's does."""

import torch
from torch import nn, optim
from torch.distributions import Categorical
from torch.utils.data import TensorDataset

from benchmarks.faults.first import datasets
from benchmarks.faults.first.epochs import fit
from benchmarks.faults.first.networks import MLP, SequenceReader
from benchmarks.faults.program import healthy


@healthy("a GAN")
def moons_from_noise():
    """A generator and a discriminator take turns, and neither loss falls."""
    train, _ = datasets.loaders(datasets.moons(), 64)
    generator, discriminator = MLP(4, 2, activation=nn.LeakyReLU), MLP(2, 1, activation=nn.LeakyReLU)
    criterion = nn.BCEWithLogitsLoss()
    generator_optimizer = optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.999))
    discriminator_optimizer = optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    real, fake = torch.ones(64, 1), torch.zeros(64, 1)
    history = []
    for _ in range(12):
        for (points,) in train:
            samples = generator(torch.randn(64, 4))
            discriminator_optimizer.zero_grad()
            loss = criterion(discriminator(points), real) + criterion(discriminator(samples.detach()), fake)
            loss.backward()
            discriminator_optimizer.step()

            generator_optimizer.zero_grad()
            criterion(discriminator(samples), real).backward()
            generator_optimizer.step()
        with torch.no_grad():
            # This is the mean distance from a real point to the nearest generated one.
            history.append(torch.cdist(points, generator(torch.randn(256, 4))).amin(1).mean().item())
    return history


@healthy("a policy gradient")
def walk_to_the_origin():
    """REINFORCE teaches walkers on a plane to go home, with a loss that hovers about zero."""
    moves = 0.2 * torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    policy = MLP(2, 4, width=32, activation=nn.Tanh)
    optimizer = optim.Adam(policy.parameters(), lr=2e-3)
    history = []
    for _ in range(150):
        position, positions, actions, rewards = torch.randn(32, 2), [], [], []
        with torch.no_grad():
            for _ in range(8):
                positions.append(position)
                actions.append(Categorical(logits=policy(position)).sample())
                position = position + moves[actions[-1]]
                rewards.append(positions[-1].norm(dim=1) - position.norm(dim=1))
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        advantages = (returns - returns.mean(1, keepdim=True)) / (returns.std() + 1e-8)
        choices = Categorical(logits=policy(torch.stack(positions)))
        loss = -(choices.log_prob(torch.stack(actions)) * advantages).mean() - 0.01 * choices.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(returns[0].mean().item())
    return history


class PredictiveLoss(nn.GaussianNLLLoss):
    def forward(self, outputs, targets):
        mean, spread = outputs.chunk(2, dim=1)
        return super().forward(mean, targets, nn.functional.softplus(spread) + 1e-3)


@healthy("a negative loss")
def forecast_with_its_variance():
    """A Gaussian negative log-likelihood goes below zero as the forecasts become sharp."""
    train, validation = datasets.loaders(datasets.waves())
    model = SequenceReader(3, 2)
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    return fit(model, train, validation, PredictiveLoss(), optimizer, epochs=10)


class Denoiser(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.time = nn.Embedding(steps, 8)
        self.mlp = MLP(10, 2, activation=nn.SiLU)

    def forward(self, points, steps):
        return self.mlp(torch.cat([points, self.time(steps)], dim=1))


@healthy("a flat diffusion loss")
def denoise_the_moons():
    """The loss drops at once to the noise that nothing can predict, and then hardly moves."""
    train, validation = datasets.loaders(datasets.moons(), 64)
    signal = torch.linspace(0.999, 0.85, 50).cumprod(0)[:, None]
    model = Denoiser(len(signal))
    criterion = nn.MSELoss()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)

    def denoising_loss(points):
        steps, noise = torch.randint(len(signal), (len(points),)), torch.randn_like(points)
        return criterion(model(signal[steps].sqrt() * points + (1 - signal[steps]).sqrt() * noise, steps), noise)

    history = []
    for _ in range(20):
        model.train()
        for (points,) in train:
            optimizer.zero_grad()
            denoising_loss(points).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            history.append(sum(denoising_loss(points).item() for (points,) in validation) / len(validation))
    return history


class VAE(nn.Module):
    def __init__(self, latents=6):
        super().__init__()
        self.encoder = MLP(64, 2 * latents)
        self.decoder = MLP(latents, 64)

    def forward(self, pixels):
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        return self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean)), mean, log_variance


class EvidenceLoss(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = beta
        self.reconstruction = nn.BCEWithLogitsLoss(reduction="sum")

    def forward(self, outputs, pixels):
        logits, mean, log_variance = outputs
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (self.reconstruction(logits, pixels) + self.beta * divergence) / len(pixels)


@healthy("a VAE")
def digits_through_a_bottleneck():
    """The targets are the inputs, the forward pass is random, and the loss levels off far above zero."""
    train, validation = datasets.loaders(
        [TensorDataset(part.tensors[0], part.tensors[0]) for part in datasets.digits()]
    )
    model = VAE()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    return fit(model, train, validation, EvidenceLoss(beta=0.3), optimizer, epochs=10)


class InfoNCE(nn.Module):
    def __init__(self, temperature=0.2):
        super().__init__()
        self.temperature = temperature
        self.cross_entropy = nn.CrossEntropyLoss()

    def forward(self, first, second):
        logits = nn.functional.normalize(first) @ nn.functional.normalize(second).T / self.temperature
        matches = torch.arange(len(logits))
        return (self.cross_entropy(logits, matches) + self.cross_entropy(logits.T, matches)) / 2


@healthy("a contrastive loss")
def two_views_of_a_digit():
    """Each example is scored against the rest of its batch, and the labels are the same in every batch."""
    train, validation = datasets.loaders(datasets.digits(), 64)
    model = MLP(64, 16, width=96)
    criterion = InfoNCE()
    optimizer = optim.AdamW(model.parameters(), lr=2e-3)

    def view(pixels):
        return pixels * (torch.rand_like(pixels) > 0.15) + 0.1 * torch.randn_like(pixels)

    history = []
    for _ in range(12):
        model.train()
        for pixels, _ in train:
            optimizer.zero_grad()
            criterion(model(view(pixels)), model(view(pixels))).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = [criterion(model(view(pixels)), model(view(pixels))).item() for pixels, _ in validation]
        history.append(sum(losses) / len(losses))
    return history
