import torch

import kit
from purestep.examples import diffusion
from purestep.examples._shared import load_digits


def test_the_exact_velocity_has_no_loss_and_draws_its_images():
    images, labels = load_digits()[0][0][:10], torch.arange(10)

    def exact(noisy, angle, labels):
        """Where each label has one image, the noise in a noisy one can be worked out."""
        clean = images[labels].flatten(1) * 2 - 1
        return (angle.cos() * noisy - clean) / angle.sin()

    assert diffusion.loss_fn(exact, (images, labels)) < 1e-8
    torch.testing.assert_close(diffusion.sample(exact, labels), images, rtol=0, atol=1e-5)


def test_diffusion_learns_to_draw_digits_and_leaves_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(diffusion, "REPEATS", 5)
    monkeypatch.setattr(diffusion, "SAMPLING_STEPS", 4)
    flags = ["--backend", "eager", "--device", "cpu", "--epochs", "2", "--run-dir", str(tmp_path)]
    # Noise would score 10%, and so would an average that stayed near the first weights.
    assert min(diffusion.main(flags)["averaged weights"]) > 0.6
    assert [image.step for image in kit.events(tmp_path).Images("samples")] == [60, 120]
