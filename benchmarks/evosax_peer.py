"""The cart-pole job in JAX: evosax's PSO and all its episodes under one `jax.jit`.

The elementwise first layer, the frozen dead states and the unrolling each make it faster than the plain form.
"""

import jax
import jax.numpy as jnp
from evosax.algorithms import PSO

from benchmarks.timing import seconds

HORIZON, LIMIT = 200, jnp.radians(12)


def episode(weights, start):
    """The return, and the steps taken before the pole fell. JAX goes on simulating after that."""

    def step(carry, _):
        state, alive, total, steps = carry
        hidden = jnp.tanh(sum(state[i] * weights[20 * i : 20 * i + 20] for i in range(4)) + weights[80:100])
        force = 20 * jnp.tanh(hidden @ weights[100:120] + weights[120])
        x, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (force + 0.05 * spin**2 * sin) / 1.1
        tipping = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        after = state + 0.02 * jnp.array([velocity, push - 0.05 * tipping * cos / 1.1, spin, tipping])
        upright = (abs(after[0]) <= 2.4) & (abs(after[2]) <= LIMIT)
        reward = upright + 100 * (abs(angle) - abs(after[2])) / LIMIT + 5 * (abs(x) - abs(after[0])) / 2.4
        return (
            jnp.where(alive & upright, after, state),
            alive & upright,
            total + jnp.where(alive, reward, 0),
            steps + alive,
        ), None

    return jax.lax.scan(step, (start, True, 0.0, 0), None, HORIZON, unroll=4)[0][2:]


def contender(n_particles, budget):
    """A warm function that returns steps per second, and the share of those steps that were in live episodes."""
    pso, generations = PSO(n_particles, jnp.zeros(121)), -(-budget // (n_particles * HORIZON))
    params = pso.default_params

    def generation(state, key):
        ask_key, start_key = jax.random.split(key)
        population, state = pso.ask(ask_key, state, params)
        starts = jax.random.uniform(start_key, (n_particles, 4), minval=-0.05, maxval=0.05)
        returns, steps = jax.vmap(episode)(population, starts)
        return pso.tell(key, population, -returns, state, params)[0], steps.sum()

    @jax.jit
    def run(key):
        population = jax.random.uniform(key, (n_particles, 121), minval=-0.5, maxval=0.5)
        state = pso.init(key, population, jnp.zeros(n_particles), params)
        return jax.lax.scan(generation, state, jax.random.split(key, generations))[1].sum()

    key, simulated = jax.random.key(0), generations * n_particles * HORIZON
    live_share = int(run(key)) / simulated
    return lambda: simulated / seconds(lambda: run(key).block_until_ready()), live_share
