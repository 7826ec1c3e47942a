import runpy
from pathlib import Path

from setuptools import find_packages, setup

# scripts/requirements.lock holds the exact versions that were tested.
TENSORFLOW = ">=2.22,<2.23"
PRESETS = {
    ".".join(("dreamer_tf", *path.parent.parts)): str(path.parent)
    for path in Path("configs").rglob("*.yaml")
}

setup(
    name="dreamer-tf",
    version=runpy.run_path("dreamer_tf/version.py")["__version__"],
    description="Dreamer and softlearning on TensorFlow 2 and Keras 3: never trains on a NaN",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11,<3.13",  # dm-control needs labmaze, which has no wheel for 3.13.
    packages=[*find_packages(include=["dreamer_tf*", "softlearning_tf*"]), *PRESETS],
    package_dir=PRESETS,
    package_data={"": ["py.typed"], **{package: ["*.yaml"] for package in PRESETS}},
    entry_points={
        "console_scripts": [
            "dreamer = dreamer_tf.cli:main",
            "softlearning = softlearning_tf.cli:main",
        ]
    },
    install_requires=[
        "absl-py>=2.5,<3",
        "box2d>=2.3.10,<3; platform_machine != 'aarch64'",  # LunarLander's. It has no wheel there.
        "dm-control>=1.0.54,<1.1",
        "filelock>=4.7,<5",
        "grpcio>=1.86,<2",
        "gymnasium[classic-control,mujoco]>=1.4,<2",
        "h5py>=3.14,<4",
        "imageio-ffmpeg>=0.8,<1",
        "imageio>=2.39,<3",
        "keras>=3.16,<4",
        "matplotlib>=3.11,<4",
        "ml-dtypes>=0.5.4,<0.7",  # TensorFlow's. 0.7 takes half a second to import.
        "mujoco>=4.2,<5",
        "numpy>=2.4,<3",
        "pillow>=13,<14",
        "protobuf>=7.37,<8",
        "pydantic>=2.14,<3",
        "pyyaml>=6,<7",
        "tensorboard>=2.22,<3",
        f"tensorflow{TENSORFLOW}",
        "tensorflow-probability>=0.25,<0.26",
        "tqdm>=4.70,<5",
        # TensorFlow Probability imports these two without declaring them.
        "setuptools>=65.5,<85",
        f"tf-keras{TENSORFLOW}",
    ],
    extras_require={
        "atari": ["ale-py>=0.12,<1"],
        "gpu": [
            f"tensorflow[and-cuda]{TENSORFLOW}; sys_platform == 'linux'",
            "nvidia-cudnn-cu12<9.11; sys_platform == 'linux'",  # Later ones lack Volta and Pascal.
        ],
        "lerobot": ["pyarrow>=27,<28"],
        "litert": ["ai-edge-litert>=2.4,<3"],
        "minari": ["minari[hdf5]>=0.6,<0.7"],
        "mlflow": ["alembic>=1,<2", "mlflow-skinny>=3.19,<4", "sqlalchemy>=2,<3"],
        "onnx": ["onnx>=1.24,<2", "onnxruntime>=1.32,<2", "tf2onnx>=1.17,<2"],
        "ray": ["ray[tune]>=2.61,<3"],
        "robotics": ["gymnasium-robotics>=1.4,<2"],
        "search": ["optuna>=5.1,<6", "ray[tune]>=2.61,<3"],
        "wandb": ["wandb>=0.32,<1"],
        "dev": [
            "hypothesis>=6.177,<7",
            "import-linter>=2.18,<3",
            "ipykernel>=7.4,<8",
            "mypy>=2.5,<3",
            "psutil>=7,<8",
            "pytest>=9.2,<10",
            "pytest-xdist>=3.9,<4",
            "ruff>=0.17,<0.18",
            "scipy>=1.17,<2",
            "types-pyyaml>=6,<7",
            "types-tqdm>=4.70,<5",
        ],
    },
)
