"""Trains a list of layers as a pipeline, and as one plain module with the same names."""

import dataclasses
from collections.abc import Callable

import torch
from oracle import WIDTH, Recipe, Turn, assert_same, config_for, device, linear, whole_weights
from torch import nn

import deepspeed
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec


def loss_fn(output, labels):
    return (output.float() - labels).square().mean()


def blocks():
    return [LayerSpec(nn.Linear, WIDTH, WIDTH), nn.ReLU(inplace=True), linear(), torch.tanh, linear(), linear()]


def tied():
    head = lambda layer, x: nn.functional.linear(x, layer.weight.T, layer.bias)
    ends = [TiedLayerSpec("ends", nn.Linear, WIDTH, WIDTH, forward_fn=forward) for forward in (None, head)]
    return [ends[0], torch.tanh, linear(), nn.Tanh(), linear(), ends[1]]


def pair(turn):
    return turn.x, turn._replace(step=turn.step + 50).x.float()


class Chain(nn.Module):
    """The oracle's model. Layer i is built from the seed 1234 + i, as `seed_layers` would."""

    def __init__(self, layers):
        super().__init__()
        self.tied_modules, self.calls = nn.ModuleDict(), []
        for index, layer in enumerate(layers):
            torch.manual_seed(1234 + index)
            if isinstance(layer, TiedLayerSpec):
                if layer.key not in self.tied_modules:
                    self.tied_modules[layer.key] = layer.typename(*layer.module_args, **layer.module_kwargs)
                module, call = self.tied_modules[layer.key], layer.forward_fn or (lambda module, x: module(x))
                layer = lambda x, module=module, call=call: call(module, x)
            elif isinstance(layer, LayerSpec):
                layer = layer.typename(*layer.module_args, **layer.module_kwargs)
            if isinstance(layer, nn.Module):
                self.add_module(str(index), layer)
            self.calls.append(layer)

    def forward(self, x):
        for call in self.calls:
            x = call(x)
        return x


@dataclasses.dataclass
class Pipeline(Recipe):
    layers: Callable = blocks
    item: Callable = pair  # From a turn to (inputs, labels).
    loss: Callable = loss_fn
    gas: int = 3
    clip: float = 0.1
    options: dict = dataclasses.field(default_factory=dict)  # Of the PipelineModule.

    def plain(self, world):
        def micro(net, backward, turn):
            inputs, labels = self.item(turn)
            loss = self.loss(net(inputs), labels)
            losses.setdefault(turn.step, []).append(loss.item())
            backward(loss)

        losses, fields = {}, {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        plain = Recipe(**fields | {"build": lambda: Chain(self.layers()), "micro": micro}).plain(world)
        plain.losses = losses
        return plain

    def module(self, stages=None, **options):
        torch.manual_seed(0)
        options = {"partition_method": "uniform", "seed_layers": True, **self.options, **options}
        with device():
            return PipelineModule(self.layers(), stages, loss_fn=self.loss, **options)

    def engine(self, mode, stages=None, module=None, **arguments):
        module = module or self.module(stages)
        settings = {"gradient_accumulation_steps": self.gas, "gradient_clipping": self.clip, **self.config}
        config = config_for(mode, self.dtype, self.zero, **settings)
        arguments = {"optimizer": self.optimizer, "model_parameters": self.trained(module), **arguments}
        return deepspeed.initialize(model=module, config=config, **arguments)[0]

    def batches(self, engine, steps):
        rank = engine.get_data_parallel_rank()
        return (self.item(Turn(step, micro, rank, self.dtype)) for step in steps for micro in range(self.gas))

    def train(self, engine, steps=None):
        steps = range(self.steps) if steps is None else steps
        engine.losses = {step: engine.train_batch(self.batches(engine, [step])).item() for step in steps}
        return engine

    def compare(self, engine, plain=None):
        plain = plain or self.plain(engine.dp_world_size).train()
        tolerance = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}[self.dtype]
        expected, found = plain.module.state_dict(), whole_weights(engine)
        assert any((expected[name] - old).abs().max() > 4 * tolerance for name, old in plain.start.items())
        assert_same(found, {name: expected[name] for name in found}, atol=tolerance)
        assert_same(engine.get_global_grad_norm(), plain.norms[-1], rtol=20 * tolerance)
        means = {step: sum(plain.losses[step]) / len(plain.losses[step]) for step in engine.losses}
        assert_same(engine.losses, means, rtol=10 * tolerance)

    def check(self, mode, stages):
        self.compare(self.train(self.engine(mode, stages)))
