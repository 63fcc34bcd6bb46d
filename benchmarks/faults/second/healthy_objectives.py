"""Healthy programs whose losses do not behave like a classifier's."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.program import healthy

from .datasets import SPARE, accuracy, digits, draw, ring, split, text, waves, windows
from .networks import MLP, ConvNet, Transformer


@healthy("a GAN")
def gan_on_a_ring():
    """A generator and a discriminator take turns, and neither loss is meant to fall."""
    generator = MLP(8, 64, 64, 2)
    discriminator = MLP(2, 64, 64, 1, activation=lambda x: F.leaky_relu(x, 0.2))
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=3e-3, betas=(0.5, 0.999))
    for _ in range(300):
        fake = generator(torch.randn(128, 8))
        d_loss = F.softplus(-discriminator(ring(128))).mean() + F.softplus(discriminator(fake.detach())).mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()
        g_loss = F.softplus(-discriminator(fake)).mean()
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
    return generator


@healthy("a policy gradient")
def reinforce_walks_to_the_origin():
    """The surrogate loss wanders about zero while the return rises."""
    moves = 0.2 * torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    policy = MLP(2, 32, len(moves), activation=torch.tanh)
    optimizer = torch.optim.RMSprop(policy.parameters(), lr=2e-3)
    history = []
    for _ in range(200):
        position = 2 * torch.rand(48, 2) - 1
        log_probs, rewards = [], []
        for _ in range(6):
            choice = torch.distributions.Categorical(logits=policy(position))
            action = choice.sample()
            log_probs.append(choice.log_prob(action))
            rewards.append(position.norm(dim=1) - (position + moves[action]).norm(dim=1))
            position = position + moves[action]
        to_go = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        advantage = (to_go - to_go.mean(1, keepdim=True)) / (to_go.std() + 1e-8)
        loss = -(torch.stack(log_probs) * advantage).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(to_go[0].mean().item())
    return history


@healthy("a negative loss")
def density_sharper_than_one():
    """A mixture predicts a density above one, so its negative log-likelihood falls below zero."""
    past, following, val_past, val_following = split(*waves(5000))
    model = MLP(16, 64, 3 * 3, activation=F.silu)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def nll(x, y):
        weight, mean, log_std = model(x.flatten(1)).chunk(3, dim=1)
        log_density = -0.5 * ((y[:, None] - mean) / log_std.exp()) ** 2 - log_std - 0.5 * math.log(2 * math.pi)
        return -torch.logsumexp(F.log_softmax(weight, dim=1) + log_density, dim=1).mean()

    history = []
    for step in range(1, 501):
        optimizer.zero_grad()
        nll(*draw(96, past, following)).backward()
        optimizer.step()
        if step % 100 == 0:
            with torch.no_grad():
                history.append(nll(val_past, val_following).item())
    return history


@healthy("a flat diffusion loss")
def noise_prediction_on_a_ring():
    """After a short fall the loss is mostly noise that no model could predict."""

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.08, 100)).cumprod(0)[:, None])
            self.net = MLP(2 + 8, 96, 96, 2, activation=F.silu)

        def forward(self, clean):
            time, noise = torch.randint(100, (len(clean),)), torch.randn_like(clean)
            noisy = self.signal[time].sqrt() * clean + (1 - self.signal[time]).sqrt() * noise
            angles = time[:, None] / 100 * 2 ** torch.arange(4)
            return F.mse_loss(self.net(torch.cat([noisy, angles.sin(), angles.cos()], 1)), noise)

    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(600):
        loss = model(ring(128))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@healthy("a VAE")
def vae_with_an_annealed_prior():
    """The loss is summed over pixels, the target is the input, and the weight of the KL term rises."""

    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = MLP(64, 96, 2 * 6), MLP(6, 96, 64)

        def forward(self, x):
            mean, log_var = self.encoder(x).chunk(2, dim=1)
            logits = self.decoder(mean + (0.5 * log_var).exp() * torch.randn_like(mean))
            return {
                "reconstruction": F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x),
                "kl": 0.5 * (mean**2 + log_var.exp() - 1 - log_var).sum(1).mean(),
            }

    images, _, val_images, _ = split(*digits())
    images, val_images = images.round(), val_images.round()
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    history = []
    for step in range(1, 501):
        out = model(draw(64, images))
        optimizer.zero_grad()
        (out["reconstruction"] + min(1.0, step / 200) * out["kl"]).backward()
        optimizer.step()
        if step % 100 == 0:
            with torch.no_grad():
                history.append(sum(model(val_images).values()).item())
    return history


@healthy("a contrastive loss")
def two_towers_match_halves():
    """The top of each digit is matched to its bottom, so the labels are the same in every batch."""
    images, _ = digits()
    top, bottom = MLP(32, 64, 24, activation=F.gelu), MLP(32, 64, 24, activation=F.gelu)
    log_scale = torch.tensor(math.log(10), requires_grad=True)
    optimizer = torch.optim.Adam([*top.parameters(), *bottom.parameters(), log_scale], lr=3e-3)
    pairs = torch.arange(64)
    for _ in range(400):
        upper, lower = images[torch.randperm(len(images))[:64]].chunk(2, dim=1)
        logits = log_scale.exp() * F.normalize(top(upper)) @ F.normalize(bottom(lower)).T
        loss = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return top, bottom


@healthy("a teacher and student")
def mean_teacher():
    """The teacher gets no gradient and follows the student as a moving average, and the loss compares softmaxes."""
    images, labels, val_images, val_labels = split(*digits(1, 8, 8))
    student = ConvNet()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
    history = []
    for step in range(1, 251):
        x, y = draw(24, images[:300], labels[:300])
        unlabelled = draw(24, images)
        with torch.no_grad():
            guess = F.softmax(teacher(unlabelled), dim=1)
        noisy = F.softmax(student(unlabelled + 0.15 * torch.randn_like(unlabelled)), dim=1)
        loss = F.cross_entropy(student(x), y) + 5 * min(1.0, step / 150) * F.mse_loss(noisy, guess)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(weight, 0.05)
            if step % 50 == 0:
                history.append(accuracy(teacher(val_images), val_labels))
    return history


@healthy("a target network")
def q_learning_in_a_corridor():
    """The targets come from a copy that is refreshed now and then, and the loss jumps each time."""
    cells = 8
    online = MLP(cells, 48, 2)
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), lr=2e-3)
    observe = torch.eye(cells)
    for step in range(500):
        state, action = torch.randint(cells - 1, (64,)), torch.randint(2, (64,))
        # One move in ten slips and goes the other way.
        direction = (2 * action - 1) * torch.where(torch.rand(64) < 0.1, -1, 1)
        reached = (state + direction).clamp(min=0)
        with torch.no_grad():
            backup = torch.where(reached == cells - 1, 1.0, 0.9 * target(observe[reached]).amax(1))
        loss = F.smooth_l1_loss(online(observe[state]).gather(1, action[:, None]).squeeze(1), backup)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 39:
            target.load_state_dict(online.state_dict())
    return online


@healthy("masked language modelling")
def fill_in_masked_characters():
    """Attention runs both ways, the labels are not shifted, and most of them are ignored."""
    tokens, _ = text()
    model = Transformer(depth=1, context=8, causal=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(300):
        original, _ = windows(tokens, 48, 8)
        hidden = torch.rand(original.shape) < 0.15
        loss = model(original.masked_fill(hidden, SPARE), original.masked_fill(~hidden, -100))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model
