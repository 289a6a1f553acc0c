import json
import struct

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.fft
from PIL import ExifTags, Image

from seqjax import UsageError, images
from seqjax.data import hub
from seqjax.images import encoder

RGB = np.kron(np.random.default_rng(0).integers(0, 256, (2, 2, 3)), np.ones((16, 16, 1))).astype(np.uint8)
GREY = np.repeat(RGB[..., :1], 3, 2)
# From the EXIF standard: what a camera stores for an upright scene.
STORED = {
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def assert_reads_as(path, expected, atol=0):
    found = images.read_picture(path, 32)
    assert found.dtype == np.uint8
    np.testing.assert_allclose(found[4::20, 4::20], expected[4::20, 4::20], atol=atol)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_picture_is_turned_as_its_exif_says(tmp_path, orientation, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    wide = np.repeat(np.repeat(RGB, 10, 0), 20, 1)
    Image.fromarray(STORED[orientation](wide)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert_reads_as(tmp_path / f"a.{suffix}", RGB, atol=3)
    assert images.read_picture(tmp_path / f"a.{suffix}", 32, keep_shape=True).shape == (16, 32, 3)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "P"),
        ("a.png", "RGBA"),
        ("a.jpg", "CMYK"),
        ("a.tif", "YCbCr"),
        ("a.tif", "LAB"),
        ("a.tif", "RGBX"),
    ],
)
def test_a_colour_mode_changes_no_colour(tmp_path, name, mode):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert_reads_as(tmp_path / name, RGB, atol=6)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", "u1", 255),
        ("a.png", "<u2", 65535),
        ("a.tif", ">u2", 65535),
        ("a.tif", "i4", 255),
        ("a.tif", "i4", 65535),
        ("a.tif", "f4", 1),
        ("a.tif", "f4", 255),
    ],
)
def test_grey_of_any_depth_keeps_its_levels(tmp_path, name, dtype, white):
    Image.fromarray((GREY[..., 0] * (white / 255)).astype(dtype)).save(tmp_path / name)
    assert_reads_as(tmp_path / name, GREY)


@pytest.mark.parametrize("value", [-1e5, 1e6, np.nan])
def test_grey_without_a_known_white_is_refused(tmp_path, value):
    Image.fromarray(np.full((4, 4), value, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UsageError, match="black and white are unknown"):
        images.read_picture(tmp_path / "a.tif", 32)


@pytest.mark.parametrize(
    ("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("PA", "a.tif")]
)
def test_what_is_transparent_is_white(tmp_path, mode, name):
    alpha = np.tile(np.repeat(np.uint8([0, 255]), 16), (32, 1))
    if mode == "P":
        image = Image.fromarray(alpha // 255).convert("P")
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    else:
        (image := Image.new(mode[:-1], (32, 32))).putalpha(Image.fromarray(alpha))
    image.save(tmp_path / name)
    assert_reads_as(tmp_path / name, np.repeat(255 - alpha[..., None], 3, 2))


def test_patches_make_a_convolution():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 7, 7, 3)), rng.normal(size=(3, 3, 3, 4))
    for stride in (1, 2):
        layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        expected = jax.lax.conv_general_dilated(x, kernel, (stride, stride), [(1, 1)] * 2, **layout)
        np.testing.assert_allclose(encoder._patches(x, stride) @ kernel.reshape(27, 4), expected, atol=1e-5)


def test_whitening_is_a_scaled_dct():
    patches = np.random.default_rng(0).normal(size=(5, 3, 3, 3))
    expected = scipy.fft.dctn(patches, axes=(1, 2, 3), norm="ortho").reshape(5, 27)
    scales = patches.reshape(5, 27) @ encoder._whitening() / expected
    np.testing.assert_allclose(scales, np.broadcast_to(scales[0], scales.shape), rtol=1e-3)
    assert 0 < scales[0, 0] < scales[0, 1:].min() / 4


@pytest.mark.parametrize("channels", [(5,), (3, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize(("side", "grid"), [(16, 4), (17, 3), (32, 4), (50, 4), (65, 3), (224, 4), (1024, 4)])
def test_any_size_gives_a_small_grid(side, grid, channels):
    module, pixels = (
        images.RegionEncoder(6, channels=channels),
        jax.ShapeDtypeStruct((2, side, side, 3), "uint8"),
    )
    regions, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), pixels)
    assert regions.shape == (2, grid, grid, 6)


def test_a_region_knows_nothing_of_distant_ones():
    """Or else a model could use what it does not attend to, and its attention would explain nothing."""
    pixels = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8).repeat(2, 0)
    pixels[1, 48:, 48:] = 255
    (before, after), _ = jax.jit(images.RegionEncoder(6).init_with_output)(jax.random.key(0), pixels)
    np.testing.assert_allclose(before[:2], after[:2], atol=1e-5)
    assert np.abs(before[3, 3] - after[3, 3]).max() > 0.1


@pytest.mark.parametrize(("kind", "turns"), [("shift", 1), ("flip", 2), ("rotate", 8)])
def test_each_augmentation_makes_its_own_symmetries_and_no_others(kind, turns):
    found = np.asarray(encoder._augmented(jax.random.key(0), np.repeat(RGB[None], 100, 0), kind))
    symmetries = [RGB, *(turn(RGB) for turn in STORED.values())][:turns]
    assert {each[::31, ::31].tobytes() for each in found} == {
        each[::31, ::31].tobytes() for each in symmetries
    }
    assert {int((each[0] == each[0, 0]).all(1).sum()) for each in found} == {14, 15, 16, 17, 18}


def torch_resnet(torch, bottleneck, depths, width, groups=1):
    """As He et al. describe it, with the stride in a bottleneck's middle, and under timm's names."""
    nn = torch.nn

    def unit(module, suffix, before, after, size, stride=1, groups=1):
        module.add_module(
            f"conv{suffix}", nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        )
        module.add_module(f"bn{suffix}", nn.BatchNorm2d(after))
        module.add_module(f"act{suffix}", nn.ReLU())

    class Block(nn.Sequential):
        def forward(self, x):
            y, *layers = x, *(each for name, each in self.named_children() if name != "downsample")
            for layer in layers[:-1]:
                y = layer(y)
            return torch.relu(y + (self.downsample(x) if hasattr(self, "downsample") else x))

    network, before = nn.Sequential(), width
    unit(network, 1, 3, width, 7, 2)
    network.add_module("pool", nn.MaxPool2d(3, 2, 1))
    for stage, depth in enumerate(depths):
        network.add_module(f"layer{stage + 1}", blocks := nn.Sequential())
        for index in range(depth):
            block, inner, stride = Block(), width * 2**stage, 2 if stage and not index else 1
            after = inner * (4 if bottleneck else 1)
            sizes = [(before, inner, 1), (inner, inner, 3, stride, groups), (inner, after, 1)]
            for number, each in enumerate(
                sizes if bottleneck else [(before, inner, 3, stride), (inner, inner, 3)]
            ):
                unit(block, number + 1, *each)
            if stride > 1 or before != after:
                block.downsample = nn.Sequential(
                    nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
                )
            blocks.append(block)
            before = after
    return network.eval()


def write_resnet(torch, folder, architecture="resnet10", **options):
    torch.manual_seed(0)
    network = torch_resnet(torch, **{"bottleneck": False, "depths": (1, 2, 1, 1), "width": 4} | options)
    for name, array in network.state_dict().items():
        if array.ndim == 1:
            array.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.2, 0.4)))
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file({k: v.numpy() for k, v in network.state_dict().items()}, folder / hub.WEIGHTS)
    scale = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": scale}))
    return network


def assert_same_features(torch, model, network):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 70, 70, 3), np.uint8)
    x = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = network(torch.tensor(x).float().permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach().numpy()
    found = images.ResNet.from_bytes(images.ResNet.from_hub(model).to_bytes())(pixels)
    assert expected.std((0, 1, 2)).max() > 0.01
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bottleneck": True}, {"bottleneck": True, "groups": 2}], ids=str)
def test_a_resnet_has_pytorchs_features(torch, tmp_path, options):
    assert_same_features(torch, str(tmp_path), write_resnet(torch, tmp_path, **options))


@pytest.mark.slow
def test_the_published_resnet_has_pytorchs_features(torch):
    try:
        weights = safetensors.numpy.load_file(hub.require(model := "timm/resnet18.a1_in1k", hub.WEIGHTS))
    except UsageError as error:
        pytest.skip(str(error))
    network = torch_resnet(torch, False, (2, 2, 2, 2), 64)
    network.load_state_dict(
        {name: torch.tensor(x) for name, x in weights.items() if not name.startswith("fc.")}
    )
    assert_same_features(torch, model, network)


@pytest.mark.slow
def test_another_network_is_refused(torch, tmp_path):
    write_resnet(torch, tmp_path, "resnetblur18")
    with pytest.raises(UsageError, match="is resnetblur18; expected a plain ResNet"):
        images.ResNet.from_hub(str(tmp_path))
    write_resnet(torch, tmp_path, depths=(1, 1))
    with pytest.raises(UsageError, match=r"it lacks 'layer3\.0\.conv1'"):
        images.ResNet.from_hub(str(tmp_path))


def test_attention_lights_its_own_region(tmp_path):
    Image.fromarray(np.repeat(RGB, 2, 1)).save(tmp_path / "a.png")
    figure = images.draw_attention(
        tmp_path / "a.png", ["$x_", "b"], [[[0, 1], [0, 0]], [[0, 0], [0.6, 0.4]]], "$^$"
    )
    figure.savefig(tmp_path / "out.png")
    picture, shade = figure.axes[1].images
    assert picture.get_extent() == shade.get_extent() and picture.get_array().shape == (128, 256, 3)
    assert (shade.get_array()[..., 3] == 0).tolist() == [[False, True], [False, False]]
    assert [axes.get_title() for axes in figure.axes] == ["", "$x_", "b"]


@pytest.mark.parametrize(
    ("size", "grid", "covered"), [(64, 4, 64), (65, 3, 96), (100, 4, 128), (224, 7, 224)]
)
def test_attention_is_drawn_where_its_regions_are(tmp_path, size, grid, covered):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    axes = images.draw_attention(tmp_path / "a.png", ["a"], np.ones((1, grid, grid)), image_size=size).axes[1]
    picture, shade = (np.add(each.get_extent(), 0.5) for each in axes.images)
    np.testing.assert_allclose(shade, picture * covered / size)
    np.testing.assert_allclose(np.add([*axes.get_xlim(), *axes.get_ylim()], 0.5), picture)


def test_floats_that_overshoot_a_little_are_clipped(tmp_path):
    Image.fromarray(np.float32([[-0.01, 0.2], [0.6, 1.01]])).save(tmp_path / "a.tif")
    assert images.read_picture(tmp_path / "a.tif", 2)[..., 0].tolist() == [[0, 51], [153, 255]]


def test_a_tag_of_the_wrong_type_does_not_stop_the_turning(tmp_path):
    orientation, resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    Image.fromarray(STORED[6](RGB)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert_reads_as(tmp_path / "a.jpg", RGB, atol=3)
