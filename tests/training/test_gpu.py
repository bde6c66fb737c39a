"""What holds on a GPU. Tests that neither mock it nor use the `meta` device skip without one."""

import copy

import pytest
import torch
from toys import generate_dataset, load_method, parametrize_action_type, parametrize_method

import offline_udrl as udrl
from offline_udrl.experiment.schedule import count_gpu_workers
from offline_udrl.training import precision
from offline_udrl.training.loop import Trainer
from offline_udrl.training.runners import split_block

GPU = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def train(method, data, seeds, device=GPU, states=(), until=None, precision="auto", **options):
    settings = udrl.Train(updates=73, hidden=(32, 32), precision=precision)
    list((trainer := Trainer(method, data, settings, seeds, device, states, **options)).run(until))
    return trainer


def flatten_weights(policy):
    return torch.nn.utils.parameters_to_vector(policy.parameters()).detach()


def get_weights(trainer, index=0):
    return flatten_weights(trainer.copy_policy(index))


@parametrize_method
@parametrize_action_type
def test_loss_and_gradients_stay_on_the_training_device(name, discrete):
    data, method = generate_dataset("Walk-v0", discrete=discrete, episodes=5), load_method(name)
    trainer = Trainer(method, data, udrl.Train(updates=1, hidden=(8,), batch_size=4, precision="fp32"), [0])
    block = trainer.batches.sample_block(trainer.sampler, [0], [0.5] * method.cycle())
    networks = trainer.learners[0].networks.to("meta")
    for networks.phase, batch in enumerate(split_block({key: value[:, 0].to("meta") for key, value in block.items()})):
        trainer.learners[0].compute_losses(batch)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in networks.parameters() if parameter.requires_grad)


@needs_gpu
@parametrize_method
@parametrize_action_type
def test_run_on_a_gpu_resumes_with_the_same_bits(name, discrete):
    data, method = generate_dataset("Walk-v0", discrete=discrete, episodes=20), load_method(name)
    resumed = train(method, data, [1], states=[copy.deepcopy(train(method, data, [1], until=50).get_state())])
    assert get_weights(resumed).equal(get_weights(train(method, data, [1])))


@needs_gpu
@pytest.mark.parametrize("method", [udrl.RWR(), udrl.UDRL(), udrl.IQL(), udrl.TD3BC()], ids=lambda method: method.name)
def test_gpu_learns_what_the_cpu_does(method):
    data, cpu = generate_dataset(discrete=False), torch.device("cpu")
    initial, expected = (get_weights(train(method, data, [0], cpu, until=n, precision="fp32")) for n in (1, 73))
    trainer = train(method, data, [0], precision="fp32")
    assert (get_weights(trainer) - expected).norm() < 0.05 * (expected - initial).norm()


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "cpu"), ((7, 5), "cuda"), ((12, 0), "cuda")])
def test_auto_skips_a_gpu_that_torch_has_no_kernels_for(capability, expected, monkeypatch, caplog):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a"], "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(precision, "_has_kernels", precision._has_kernels.__wrapped__)
    assert precision.choose_device("auto").type == expected
    assert ("V100" in caplog.text) == (expected == "cpu")


def test_workers_take_the_gpus_in_turn_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [precision.choose_device("cuda", worker).index for worker in range(5)] == [0, 1, 2, 0, 1]
    assert precision.choose_device("cuda:1", 2).index == 1
    assert [count_gpu_workers(udrl.Compute(device=name)) for name in ("cuda", "cuda:1", "cpu")] == [12, 4, None]
