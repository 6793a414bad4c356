import re
from pathlib import Path

from setuptools import find_packages, setup

MAPPED = ["trainers", "datasets", "configs"]  # top-level folders that install inside the package

setup(
    name="atprompt",
    version=re.findall(r'__version__ = "(.+)"', Path("src/atprompt/__init__.py").read_text())[0],
    description="Fast, exact prompt learning for CLIP: ATPrompt, AAPL and their baselines",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.14",
    packages=[*find_packages("src"), *(f"atprompt.{folder}" for folder in MAPPED)],
    package_dir={"": "src", **{f"atprompt.{folder}": folder for folder in MAPPED}},
    package_data={"atprompt": ["py.typed", "classifier/*.html"], "atprompt.configs": ["**/*.yaml", "*.csv"]},
    install_requires=Path("requirements.txt").read_text().splitlines(),
    extras_require={
        "dassl": ["pandas"],  # Dassl's other imports are ours too, but for wilds: see docs/dassl.md
        "llm": ["openai>=3.80"],
        "hf": ["transformers>=5.27", "sentencepiece"],  # for text towers and tokenizers that only it has
        "dask": ["dask[distributed]>=2027.1"],
        "onnx": ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7"],  # onnxruntime has no build for Python 3.15
        "dev": [
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "ruff",
            "types-PyYAML",
            "types-tabulate",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["atprompt = atprompt.cli:main"]},
)
