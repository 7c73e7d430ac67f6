"""Conversions of the suite `engine` in awkward shapes, for the suites `cuda` and `shapes`."""

from devaddr.cli.bench.engine import CONVERSIONS

_LIKE = {
    "c17_5hd_f16": ("act_5hd_f16", (16, 17, 111, 111)),
    "c17_nhwc_f32": ("act_nhwc_f32", (16, 17, 111, 111)),
    "c3_nhwc_f32": ("act_nhwc_f32", (32, 3, 224, 224)),
    "pow2_nhwc_f32": ("act_nhwc_f32", (8, 64, 128, 128)),
    "pow2_5hd_f16": ("act_5hd_f16", (8, 64, 128, 128)),
    "7x7_5hd_f16": ("act_5hd_f16", (256, 512, 7, 7)),
    "1x1_fz_f16": ("conv_fz_f16", (2048, 2048, 1, 1)),
    "7x7_fz_f16": ("conv_fz_f16", (256, 256, 7, 7)),
    "odd_fz_f16": ("conv_fz_f16", (500, 500, 3, 3)),
    "odd_nz_f16": ("mat_nz_f16", (3001, 2999)),
}
AWKWARD = {name: CONVERSIONS[like]._replace(shape=shape) for name, (like, shape) in _LIKE.items()}
