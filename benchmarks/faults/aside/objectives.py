"""Healthy programs whose loss looks odd."""

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.faults.aside import data
from benchmarks.faults.program import healthy


def mlp(inputs, width, outputs, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


@healthy("a GAN")
def forger_of_moons():
    """A generator and a discriminator take turns, and neither loss goes down."""
    points = data.moons()
    generator, discriminator = mlp(4, 48, 2), mlp(2, 48, 1, lambda: nn.LeakyReLU(0.2))
    opt_g = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    opt_d = optim.Adam(discriminator.parameters(), lr=3e-3, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    real_label, fake_label = torch.ones(96, 1), torch.zeros(96, 1)
    for (real,) in data.batches(points, steps=300, batch_size=96):
        fake = generator(torch.randn(96, 4))
        opt_d.zero_grad()
        criterion(discriminator(real), real_label).backward()
        criterion(discriminator(fake.detach()), fake_label).backward()
        opt_d.step()

        opt_g.zero_grad()
        criterion(discriminator(fake), real_label).backward()
        opt_g.step()
    return torch.cdist(points, fake.detach()).min(1).values.mean().item()


@healthy("a policy gradient")
def reinforce_walks_to_the_origin():
    """REINFORCE with standardised returns has a loss that wanders around zero while the reward rises."""
    policy = mlp(2, 24, 4, nn.Tanh)
    optimizer = optim.Adam(policy.parameters(), lr=4e-3)
    moves = 0.25 * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
    for _ in range(140):
        position = torch.rand(24, 2) * 3 - 1.5
        log_probs, entropies, rewards = [], [], []
        for _ in range(6):
            choice = torch.distributions.Categorical(logits=policy(position))
            action = choice.sample()
            before, position = position, position + moves[action]
            log_probs.append(choice.log_prob(action))
            entropies.append(choice.entropy())
            rewards.append(before.norm(dim=1) - position.norm(dim=1))
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        advantages = (returns - returns.mean(1, keepdim=True)) / (returns.std() + 1e-8)
        loss = -(torch.stack(log_probs) * advantages).mean() - 0.02 * torch.stack(entropies).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return returns[0].mean().item()


@healthy("a negative loss")
def forecast_with_error_bars():
    """A Gaussian negative log-likelihood goes below zero as the predicted spread narrows."""
    history, following = data.waves(3000)
    net = mlp(16, 48, 2, nn.SiLU)
    opt = optim.Adam(net.parameters(), lr=2e-3)
    for xb, yb in data.batches(history.squeeze(2), following, steps=350, batch_size=64):
        mean, spread = net(xb).unbind(1)
        loss = -torch.distributions.Normal(mean, F.softplus(spread) + 0.02).log_prob(yb).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@healthy("a flat diffusion loss")
def denoising_the_moons():
    """The noise-prediction loss reaches its floor early, and then moves only with the sampled timesteps."""

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.time = nn.Embedding(50, 14)
            self.net = mlp(16, 64, 2, nn.GELU)

        def forward(self, noisy, t):
            return self.net(torch.cat([noisy, self.time(t)], dim=1))

    alpha_bar = (1 - torch.linspace(1e-3, 0.15, 50)).cumprod(0)[:, None]
    model = Denoiser()
    opt = optim.AdamW(model.parameters(), lr=3e-3)
    for (clean,) in data.batches(data.moons(), steps=500, batch_size=64):
        t, noise = torch.randint(50, (64,)), torch.randn_like(clean)
        noisy = alpha_bar[t].sqrt() * clean + (1 - alpha_bar[t]).sqrt() * noise
        loss = F.mse_loss(model(noisy, t), noise)
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


@healthy("raw regression targets")
def disease_progression_in_its_own_units():
    """The targets run into the hundreds, so the squared error stays in the thousands."""
    x, y, x_val, y_val = data.diabetes(raw_targets=True)
    model = mlp(10, 32, 1)
    criterion = nn.MSELoss()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for _ in range(25):
        model.train()
        for inputs, targets in data.loader(x, y[:, None]):
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(x_val), y_val[:, None])
    return val_loss.item()


@healthy("a VAE")
def variational_autoencoder_of_digits():
    """The input is also the target, the forward pass is random, and the KL term rises."""

    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 64, 12), mlp(6, 64, 64)

        def forward(self, x):
            mu, logvar = self.encoder(x).chunk(2, dim=1)
            z = mu + torch.randn_like(mu) * (0.5 * logvar).exp()
            return torch.sigmoid(self.decoder(z)), mu, logvar

    def negative_elbo(x):
        recon, mu, logvar = model(x)
        kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
        return F.binary_cross_entropy(recon, x, reduction="sum") + kl

    x, _, x_val, _ = data.digits()
    x, x_val = x.round(), x_val.round()
    model = VAE()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(15):
        model.train()
        for (pixels,) in data.loader(x, batch_size=64):
            optimizer.zero_grad()
            negative_elbo(pixels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val_loss = negative_elbo(x_val) / len(x_val)
    return val_loss.item()


@healthy("a contrastive loss")
def top_halves_find_their_bottom_halves():
    """Two towers are matched across the batch, with labels that are the same range at every step."""

    class TwoTowers(nn.Module):
        def __init__(self):
            super().__init__()
            self.top, self.bottom = mlp(32, 64, 16), mlp(32, 64, 16)
            self.logit_scale = nn.Parameter(torch.tensor(1 / 0.07).log())

        def forward(self, top, bottom):
            return self.logit_scale.exp() * F.normalize(self.top(top)) @ F.normalize(self.bottom(bottom)).T

    x, _, _, _ = data.digits()
    model = TwoTowers()
    opt = optim.AdamW(model.parameters(), lr=2e-3)
    pairs = torch.arange(64)
    for _ in range(13):
        for top, bottom in data.loader(x[:, :32], x[:, 32:], batch_size=64, drop_last=True):
            logits = model(top, bottom)
            loss = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
            opt.zero_grad()
            loss.backward()
            opt.step()
    return loss.item()
