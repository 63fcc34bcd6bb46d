"""Files that are shaped like real ones."""

import struct

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

WIDTH, VOCABULARY = 2048, 128_256
SIDES = {"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (512, WIDTH), "self_attn.v_proj": (512, WIDTH)}
SIDES |= {"self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (8192, WIDTH), "mlp.up_proj": (8192, WIDTH)}
SIDES |= {"mlp.down_proj": (WIDTH, 8192)}


def trained(rng, shape):
    """As in a trained matrix, rows and columns differ in size and a few directions stand out."""
    values = rng.standard_normal(shape, np.float32)
    values += rng.standard_normal((shape[0], 16), np.float32) @ rng.standard_normal((16, shape[1]), np.float32) / 12
    values *= rng.lognormal(0, 0.2, shape[1]).astype("f4")
    values *= rng.lognormal(-4, 0.2, (shape[0], 1)).astype("f4")
    return values


def write_llama(path, perturbed_path):
    """Twelve blocks make 2 GB in bfloat16. The blocks share their values, which saves time and no reader knows."""
    rng = np.random.default_rng(0)
    by_kind = {kind: trained(rng, shape) for kind, shape in {**SIDES, "embed_tokens": (VOCABULARY, WIDTH)}.items()}
    by_kind["self_attn.k_proj"][7] *= 12
    by_kind |= {f"{kind}_layernorm": rng.lognormal(-1, 0.2, WIDTH).astype("f4") for kind in ("input", "post_attention")}
    for file in path, perturbed_path:
        narrow = {kind: values.astype(ml_dtypes.bfloat16) for kind, values in by_kind.items()}
        weights = {"model.embed_tokens.weight": narrow.pop("embed_tokens")}
        weights |= {f"model.layers.{at}.{kind}.weight": weight for at in range(12) for kind, weight in narrow.items()}
        save_file(weights, file)
        for values in by_kind.values():
            values += np.float32(4e-4) * rng.standard_normal(values.shape[-1:], np.float32)


def write_scalars(folder, steps, tags=10, seed=0, checksums=True):
    """As SummaryWriter does. Working out the checksums of millions of records would take minutes."""
    folder.mkdir(parents=True)
    rng, heads = np.random.default_rng(seed), {}
    names = ["loss", *(f"metric_{at}" for at in range(1, tags))]
    values = (2 * np.exp(-5 * np.arange(steps) / steps)[:, None] + rng.uniform(0.1, 0.2, (steps, tags))).tolist()
    event = Event(wall_time=1.7e9)
    value = event.summary.value.add()
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        for step, row in enumerate(values):
            for name, number in zip(names, row, strict=True):
                event.step, value.tag, value.simple_value = step, name, number
                record = event.SerializeToString()
                length = struct.pack("<Q", len(record))
                head = heads.get(length) or heads.setdefault(length, length + struct.pack("<I", masked_crc32c(length)))
                file.write(head + record + struct.pack("<I", masked_crc32c(record) if checksums else 0))
    return folder
