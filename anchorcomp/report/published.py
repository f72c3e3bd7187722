"""The figures printed in the two papers."""

# "Anchor-Conditioned Compositional Control for Landscape Image Generation"

# step: detection, mean horizon, its standard deviation, deviation
TABLE2 = {
    500: (1.0, 0.465, 0.148, 0.191),
    2000: (0.75, 0.302, 0.002, 0.031),
    5000: (1.0, 0.341, 0.091, 0.074),
    7000: (1.0, 0.305, 0.008, 0.028),
    10000: (1.0, 0.300, 0.003, 0.033),
}
TABLE2_IMAGE_COUNT = 4

# variant: detection, deviation, rule of thirds, sharpness, CLIP score, NIQE
TABLE3 = {
    "baseline": (0.766, 0.073, 0.500, 2171, 0.294, 8.79),
    "lora": (0.816, 0.077, 0.636, 1078, 0.280, 8.51),
    "concat": (0.766, 0.073, 0.500, 2171, 0.294, 8.79),
    "paper": (0.850, 0.062, 0.817, 4606, 0.297, 7.44),
}
TABLE3_IMAGE_COUNT = 60

# category: photos, steps, detection, deviation
TABLE4 = {
    "mixed": (4713, 10000, 0.833, 0.048),
    "mountain": (1534, 1301, 1.0, 0.033),
    "forest": (1149, 1301, 1.0, 0.029),
    "desert": (1042, 1301, 1.0, 0.033),
}
TABLE4_IMAGE_COUNT = 100

# "Mask-Guided Diffusion for Compositional Scene Generation"

# variant: FID, CLIP similarity, IoU
MASK_TABLE = {
    "baseline": (23.4, 0.29, 0.41),
    "controlnet": (18.9, 0.28, 0.64),
    "gligen": (17.2, 0.30, 0.68),
    "paper": (11.8, 0.32, 0.76),
}

# variant: its change in FID, and in IoU
MASK_ABLATIONS = {"single-branch": (4.3, None), "no-layout-dropout": (None, -0.061)}
