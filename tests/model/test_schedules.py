import diffusers
import pytest
import torch

from anchorcomp.model.schedules import EpsilonSchedule, FlowSchedule, VelocitySchedule
from tests.tensors import create_generator

DDPM = diffusers.DDPMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
CLEAN, NOISE = torch.randn(2, 3, 4, 2, 5, generator=create_generator())
NOISE_LEVELS = torch.tensor([0.01, 0.5, 0.999])


@pytest.mark.parametrize(
    "schedule",
    [EpsilonSchedule.from_config(DDPM.config), VelocitySchedule.from_config(DDPM.config), FlowSchedule()],
)
def test_the_target_implies_the_clean_latents(schedule):
    timesteps = schedule.get_timesteps(NOISE_LEVELS)
    noisy, target = schedule.add_noise(CLEAN, NOISE, timesteps), schedule.get_target(CLEAN, NOISE, timesteps)
    torch.testing.assert_close(schedule.predict_x0(noisy, target, timesteps), CLEAN, atol=1e-5, rtol=0)


def test_the_diffusion_schedules_match_diffusers():
    schedule = VelocitySchedule.from_config(DDPM.config)
    arguments = CLEAN, NOISE, schedule.get_timesteps(NOISE_LEVELS)
    torch.testing.assert_close(schedule.add_noise(*arguments), DDPM.add_noise(*arguments))
    torch.testing.assert_close(schedule.get_target(*arguments), DDPM.get_velocity(*arguments))


def test_the_flow_schedule_matches_diffusers_training_examples():
    """They add noise with the scheduler's sigmas and regress `noise - model_input`."""
    scheduler, schedule = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), FlowSchedule()
    timesteps = scheduler.timesteps[[0, 400, 990]]
    torch.testing.assert_close(
        schedule.add_noise(CLEAN, NOISE, timesteps), scheduler.scale_noise(CLEAN, timesteps, NOISE)
    )
    torch.testing.assert_close(schedule.get_target(CLEAN, NOISE, timesteps), NOISE - CLEAN)
