"""A script for the tests of starters, which must end with plain PyTorch's weights however it is started."""

import torch

SCRIPT = """
    import torch

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def batch(step):
        return torch.randn(6, 5, generator=torch.Generator().manual_seed(step))

    if __name__ == "__main__":
        import deepspeed

        model, optimizer = build()
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_batch_size": 6, "gradient_clipping": 0, "zero_optimization": zero}
        config["zero_allow_untested_optimizer"] = True
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for step in range(3):
            engine.backward(engine(batch(step).chunk(world)[rank]).square().mean())
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            torch.save([p.detach().clone() for p in model.parameters()], f"weights{rank}.pt")
"""


def prepare(lab):
    """Write the script as train.py. Returns a function that checks the weights of that many ranks."""
    lab.write("train.py", SCRIPT)
    script = {"__name__": "oracle"}
    exec((lab.folder / "train.py").read_text(), script)
    model, optimizer = script["build"]()
    for step in range(3):
        optimizer.zero_grad()
        model(script["batch"](step)).square().mean().backward()
        optimizer.step()

    def check(world):
        weights = [torch.load(path) for path in lab.folder.glob("weights*.pt")]
        torch.testing.assert_close(weights, [list(model.parameters())] * world)

    return check
