"""A character-level transformer in JAX, with Equinox and optax, that learns to write like Python's reference manual.

Kill it whenever you like and run it again: it ends with the same weights.
"""

import argparse
import textwrap
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import pillion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/char_transformer")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--score-every", type=int, default=100)
parser.add_argument("--save-every", default="10 s")
args = parser.parse_args()

lines = [line.strip() for _, page in sorted(topics.items()) for line in page.splitlines()]
text = " ".join(line for line in lines if line[:1].isalpha())  # the prose, without tables and rules
alphabet = sorted(set(text))
codes = {character: code for code, character in enumerate(alphabet)}
train_text, val_text = jnp.split(jnp.array([codes[character] for character in text]), [len(text) * 9 // 10])


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list[eqx.nn.LayerNorm]
    dropout: eqx.nn.Dropout

    def __init__(self, width, key):
        attention_key, mlp_key = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(4, width, key=attention_key)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=mlp_key)
        self.norms = [eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)]
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, key):
        h = jax.vmap(self.norms[0])(x)
        x += self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        return x + self.dropout(jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x)), key=key)


class Transformer(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, width, layers, key):
        tokens_key, positions_key, head_key, *keys = jax.random.split(key, 3 + layers)
        self.tokens = 0.1 * jax.random.normal(tokens_key, (len(alphabet), width))
        self.positions = 0.1 * jax.random.normal(positions_key, (args.context, width))
        self.blocks = [Block(width, each) for each in keys]
        self.head = eqx.nn.Linear(width, len(alphabet), key=head_key)

    def __call__(self, window, key):
        x = self.tokens[window] + self.positions
        for number, block in enumerate(self.blocks):
            x = block(x, jax.random.fold_in(key, number))
        return jax.vmap(self.head)(x)


def loss_on(model, source, key):
    """The cross-entropy of a batch of windows, drawn at random from the source."""
    window_key, dropout_key = jax.random.split(key)
    starts = jax.random.randint(window_key, (args.batch_size, 1), 0, len(source) - args.context)
    windows = source[starts + jnp.arange(args.context + 1)]
    logits = jax.vmap(model)(windows[:, :-1], jax.random.split(dropout_key, args.batch_size))
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@eqx.filter_jit
def train_step(model, opt_state, key, source):
    key, step_key = jax.random.split(key)
    loss, gradients = eqx.filter_value_and_grad(loss_on)(model, source, step_key)
    updates, opt_state = optimizer.update(gradients, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), opt_state, key, loss


@eqx.filter_jit
def val_loss(model, source):
    return loss_on(eqx.nn.inference_mode(model), source, jax.random.key(0))


@eqx.filter_jit
def write(model, window, keys):
    def next_character(window, key):
        code = jax.random.categorical(key, 1.5 * eqx.nn.inference_mode(model)(window, key)[-1])
        return jnp.append(window[1:], code), code

    return jax.lax.scan(next_character, window, keys)[1]


model_key, train_key, writing_key = jax.random.split(jax.random.key(0), 3)
model = Transformer(args.width, args.layers, model_key)
schedule = optax.warmup_cosine_decay_schedule(0.0, 5e-3, args.steps // 20, args.steps)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

plugins = [pillion.Checkpoint(every=args.save_every)]
with pillion.Run(args.folder, config=args, plugins=plugins, allow_change=["folder", "save_every"]) as run:
    # JAX values cannot change in place, so they live on the namespace. The key decides the data and the dropout.
    s = run.track(model=model, opt_state=optimizer.init(eqx.filter(model, eqx.is_array)), key=train_key)
    for step in run.steps(args.steps):
        s.model, s.opt_state, s.key, loss = train_step(s.model, s.opt_state, s.key, train_text)
        run.log(loss=loss)
        if (step + 1) % args.score_every == 0:
            run.score(val_loss=val_loss(s.model, val_text))

written = write(s.model, val_text[: args.context], jax.random.split(writing_key, 300))
print(textwrap.fill("".join(alphabet[code] for code in written.tolist())))
