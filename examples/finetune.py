"""Fine-tunes distilgpt2 on Python's own help texts, with one bug: the gradients are never cleared."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

ids = tokenizer(" ".join(" ".join(topics.values()).split())[:60_000], return_tensors="pt", verbose=False).input_ids[0]
rows = ids[: len(ids) // 24 * 24].view(-1, 24)

for step in range(41):
    batch = rows[torch.randint(len(rows), (4,))]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
