"""The models as the papers write them: float64, a sample at a time, every input built in full.

It shares no code with dinrec, only the names of the parameters.
"""

import torch
import torch.nn.functional as F

PATTERNS = "encoders.0.patterns"
REFINER = f"{PATTERNS}.refiner"


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)


def mlp(p, name, x, config, training):
    s, layer = linear(p, f"{name}.first", x), 0
    while f"{name}.rest.{layer}.weight" in p:
        unit = f"{name}.activations.{layer}"
        if config.activation != "dice":
            s = torch.where(s > 0, s, p.get(f"{unit}.weight", 0) * s)
        elif len(s):
            mean, variance = (
                (s.mean(0), s.var(0, correction=0)) if training else (p[f"{unit}.mean"], p[f"{unit}.variance"])
            )
            gate = 1 / (1 + torch.exp(-(s - mean) / torch.sqrt(variance + 1e-8)))
            s = gate * s + (1 - gate) * p[f"{unit}.alpha"] * s
        s, layer = linear(p, f"{name}.rest.{layer}", s), layer + 1
    return s[:, 0]


def attention(p, name, histories, candidates, config, training):
    """One tensor of weights per sample."""
    inputs = []
    for events, candidate in zip(histories, candidates, strict=True):
        target = candidate.expand_as(events)
        if config.attention == "outer":
            inputs.append(torch.cat([target, events, (target[:, :, None] * events[:, None, :]).flatten(1)], 1))
        else:
            inputs.append(torch.cat([target, events, target - events, target * events], 1))
    weights = mlp(p, f"{name}.mlp", torch.cat(inputs), config, training).split([len(h) for h in histories])
    return [w.softmax(0) if config.softmax else w for w in weights]


def with_positions(scale, events):
    starts = [*range(16), *(round(16 * 2 ** (i / 4)) for i in range(48))]
    distances = range(len(events) - 1, -1, -1)
    return events * scale[[sum(start <= distance for start in starts) - 1 for distance in distances]]


def refiner_logits(p, events):
    """For a window of up to l events."""
    x = events + p[f"{REFINER}.position"][-len(events) :]
    for layer in (f"{REFINER}.layers.0", f"{REFINER}.layers.1"):

        def norm(i, x, layer=layer):
            return F.layer_norm(x, x.shape[1:], p[f"{layer}.norms.{i}.weight"], p[f"{layer}.norms.{i}.bias"])

        x = norm(0, x + F.scaled_dot_product_attention(*linear(p, f"{layer}.project", x)[None].chunk(3, 2))[0])
        x = norm(1, x + linear(p, f"{layer}.feed.2", F.silu(linear(p, f"{layer}.feed.0", x))))
    return linear(p, f"{REFINER}.score.2", F.silu(linear(p, f"{REFINER}.score.0", x)))[:, 0]


def highest(scores, count):
    return sorted(range(len(scores)), key=lambda i: (scores[i], i), reverse=True)[:count]


def pattern_parts(p, histories, candidates, weights, refiner_events, config, training):
    dpn = config.encoder_config

    def encode(events):
        return linear(p, f"{PATTERNS}.encoder", F.pad(events, (0, 0, dpn.keep - len(events), 0)).flatten())

    targets, patterns = [], []
    for b, events in enumerate(histories):
        targets.append(encode(torch.cat([events[max(0, len(events) - dpn.keep + 1) :], candidates[b : b + 1]])))
        found = []
        scores = weights[b] + (0 if config.paper else F.cosine_similarity(events, candidates[b : b + 1]))
        for end in highest(scores.tolist() if dpn.retrieval else range(len(events)), dpn.patterns):
            window = list(range(max(0, end - dpn.window + 1), end + 1))
            logits = refiner_logits(p, refiner_events[b][window]).tolist() if dpn.refinement else window
            found.append(encode(events[[window[i] for i in sorted(highest(logits, dpn.keep))]]))
        patterns.append(torch.stack(found) if found else events[:0])
    targets = torch.stack(targets)
    if dpn.pattern_attention:
        weights = attention(p, f"{PATTERNS}.unit", patterns, targets, config, training)
    else:
        weights = [torch.ones(len(found), dtype=found.dtype) / len(found) for found in patterns]
    joint = torch.stack([w @ found for w, found in zip(weights, patterns, strict=True)]) * targets
    return [joint] if config.paper else [joint, targets]


def crossed(p, first, cross):
    """DCN-V2's equations 1 and 2."""
    x = first
    for name in (f"head.crosses.{layer}" for layer in range(cross.layers)):
        weight = p[f"{name}.1.weight"] @ p[f"{name}.0.weight"] if cross.rank else p[f"{name}.weight"]
        x = first * (x @ weight.T + p[f"{name}.1.bias" if cross.rank else f"{name}.bias"]) + x
    return x


def tower(p, config, features, histories, training=True):
    """`histories` is a list of (each sample's events, candidates, each sample's events for the refiner)."""
    parts = [features]
    for i, (events, candidates, refiner_events) in enumerate(histories):
        looked_up = events
        if config.name not in ("base", "sum") and not config.paper:
            events = [with_positions(p[f"encoders.{i}.recency.scale"], e) for e in events]
        total = torch.stack([e.sum(0) for e in events])
        if config.name in ("base", "sum"):
            parts.append(total)
            continue
        weights = attention(p, f"encoders.{i}.unit", events, candidates, config, training)
        interest = torch.stack([w @ e for w, e in zip(weights, events, strict=True)])
        if not config.paper:
            parts += [interest, total, interest * candidates]
        else:
            parts += [interest, total] if config.name == "dpn" else [interest]
        if config.name == "dpn" and i == 0:
            parts += pattern_parts(p, looked_up, candidates, weights, refiner_events, config, training)
    x = torch.cat(parts, 1)
    return mlp(p, "head.mlp", crossed(p, x, config.head_config) if config.head == "cross" else x, config, training)
