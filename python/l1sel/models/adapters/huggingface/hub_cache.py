"""Finds a model's files in the local cache of the Hugging Face hub."""

from pathlib import Path


def list_snapshots(name: str) -> list[Path]:
    """Return the cached revisions of the repository `name`, with that of the main branch first."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    main = repository / "refs" / "main"
    main_commit = main.read_text().strip() if main.is_file() else None
    snapshots = filter(Path.is_dir, repository.glob("snapshots/*"))
    return sorted(snapshots, key=lambda snapshot: (snapshot.name != main_commit, snapshot))


def list_weight_files(snapshot: Path) -> list[Path]:
    return [*snapshot.glob("model*.safetensors")] or [*snapshot.glob("pytorch_model*.bin")]
