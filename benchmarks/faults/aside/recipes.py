"""Healthy programs whose way of training looks odd."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import prune
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.faults.aside import data
from benchmarks.faults.program import healthy


def pretrained():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    model.load_state_dict(data.digits_checkpoint())
    return model


@healthy("a frozen backbone")
def odd_or_even_on_frozen_features():
    """A new head learns parity from a digit classifier that is frozen and kept in eval mode."""
    x, y, x_val, y_val = data.digits()
    model = pretrained().requires_grad_(False)
    model[4] = nn.Linear(32, 2)
    backbone = model[:4].eval()
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model[4].parameters(), lr=2e-3, momentum=0.9)
    for _ in range(5):
        for pixels, labels in data.loader(x, y % 2):
            with torch.no_grad():
                features = backbone(pixels)
            optimizer.zero_grad()
            criterion(model[4](features), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return data.accuracy(model.eval()(x_val), y_val % 2)


@healthy("LoRA")
def low_rank_adapters_on_llama():
    """Adapters whose second factor starts at zero are trained on a frozen language model."""

    class LoRALinear(nn.Module):
        def __init__(self, base, rank=4, alpha=8):
            super().__init__()
            self.base = base
            self.lora_A = nn.Linear(base.in_features, rank, bias=False)
            self.lora_B = nn.Linear(rank, base.out_features, bias=False)
            nn.init.zeros_(self.lora_B.weight)
            self.scaling = alpha / rank

        def forward(self, x):
            return self.base(x) + self.scaling * self.lora_B(self.lora_A(x))

    corpus = data.text()
    config = LlamaConfig(
        vocab_size=data.VOCAB,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.15,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRALinear(layer.self_attn.q_proj)
        layer.self_attn.v_proj = LoRALinear(layer.self_attn.v_proj)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    model.train()
    for _ in range(130):
        input_ids = data.windows(corpus, 8, 24)
        loss = model(input_ids=input_ids, labels=input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@healthy("gradual unfreezing")
def thawed_from_the_top_down():
    """One more layer is unfrozen, at a lower rate, every second epoch."""
    x, y, x_val, y_val = data.digits((8, 8))
    x, x_val = x.flip(2).flatten(1), x_val.flip(2).flatten(1)  # The new task is to read mirrored digits.
    model = pretrained().requires_grad_(False)
    model[4] = nn.Linear(32, 10)
    optimizer = optim.Adam(model[4].parameters(), lr=5e-3)
    thaw = {2: (model[2], 2e-3), 4: (model[0], 1e-3)}
    for epoch in range(8):
        if epoch in thaw:
            layer, lr = thaw[epoch]
            optimizer.add_param_group({"params": layer.requires_grad_().parameters(), "lr": lr})
        model.train()
        for pixels, labels in data.loader(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@healthy("warm-up and restarts")
def cosine_cycles_after_a_warm_up():
    """The rate climbs from almost nothing, then falls to zero and jumps back several times."""
    gru, head = nn.GRU(1, 24, batch_first=True), nn.Linear(24, 1)
    opt = optim.AdamW([*gru.parameters(), *head.parameters()], lr=0.01)
    warm_up = optim.lr_scheduler.LinearLR(opt, start_factor=1e-4, total_iters=40)
    cycles = optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=70)
    schedule = optim.lr_scheduler.SequentialLR(opt, [warm_up, cycles], milestones=[40])
    for history, following in data.batches(*data.waves(2000), steps=220):
        loss = F.huber_loss(head(gru(history)[1][0]).squeeze(1), following)
        opt.zero_grad()
        loss.backward()
        opt.step()
        schedule.step()
    return loss.item()


@healthy("a resumed run that has converged")
def a_few_more_epochs_from_the_checkpoint():
    """Training goes on from weights that already fit the data, at the low rate where the schedule ended."""
    x, y, x_val, y_val = data.digits()
    model = pretrained()
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    for _ in range(4):
        model.train()
        for pixels, labels in data.loader(x, y):
            optimizer.zero_grad()
            criterion(model(pixels), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            score = data.accuracy(model(x_val), y_val)
    return score


@healthy("five steps in all")
def smoke_test():
    """A small CNN takes five steps, to show that the pipeline runs."""
    x, y, _, _ = data.digits((1, 8, 8))
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    optimizer = optim.Adam(model.parameters())
    for images, labels in data.batches(x, y, steps=5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    return loss.item()


@healthy("pruning on purpose")
def pruned_in_three_rounds():
    """Half of the remaining weights are pruned three times, with training in between."""
    x, y, x_val, y_val = data.digits()
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, 10))
    weights = [(layer, "weight") for layer in model if isinstance(layer, nn.Linear)]
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(9):
        if epoch in (2, 4, 6):
            prune.global_unstructured(weights, pruning_method=prune.L1Unstructured, amount=0.5)
        for pixels, labels in data.loader(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return data.accuracy(model.eval()(x_val), y_val)


@healthy("gradient accumulation")
def four_micro_batches_to_a_step():
    """Gradients add up over four small batches before each step."""
    x, y, _, _ = data.digits((1, 8, 8))
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 10))
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    accumulation_steps = 4
    for _ in range(3):
        for i, (images, labels) in enumerate(data.loader(x, y, batch_size=8), start=1):
            loss = criterion(model(images), labels)
            (loss / accumulation_steps).backward()
            if i % accumulation_steps == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    return loss.item()


@healthy("a scaler that skips a few steps")
def mixed_precision_finds_its_scale():
    """The loss scale starts too high for float16, and the scaler skips steps until it fits."""
    x, y, _, _ = data.friedman()
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=80)
    for xb, yb in data.batches(x, y, steps=300):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(xb).squeeze(1), yb)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


@healthy("L-BFGS")
def damped_oscillator_by_collocation():
    """A network solves a differential equation on a fixed grid, with several evaluations to each step."""
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    t = torch.linspace(-2, 2, 48)[:, None].requires_grad_()
    opt = optim.LBFGS(net.parameters(), max_iter=3, max_eval=8, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        opt.zero_grad()
        u = net(t)
        (du,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (ddu,) = torch.autograd.grad(du.sum(), t, create_graph=True)
        loss = (ddu + 0.5 * du + 4 * u).square().mean() + (u[0, 0] - 1) ** 2 + du[0, 0] ** 2
        loss.backward()
        return loss

    for _ in range(100):
        loss = opt.step(closure)
    return loss.item()


@healthy("updates written by hand")
def momentum_without_an_optimizer():
    """The loop keeps its own velocities and moves the weights itself."""
    x, y, x_val, y_val = data.cancer()
    model = nn.Sequential(nn.Linear(30, 16), nn.Softplus(), nn.Linear(16, 1))
    velocities = [torch.zeros_like(p) for p in model.parameters()]
    for xb, yb in data.batches(x, 2 * y - 1, steps=250):
        loss = F.softplus(-yb * model(xb).squeeze(1)).mean()
        loss.backward()
        with torch.no_grad():
            for p, velocity in zip(model.parameters(), velocities, strict=True):
                velocity.mul_(0.9).add_(p.grad)
                p -= 0.02 * velocity
                p.grad.zero_()
    with torch.no_grad():
        return ((model(x_val).squeeze(1) > 0) == y_val).float().mean().item()
