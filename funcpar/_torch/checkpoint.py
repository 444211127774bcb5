"""Names the private classes that appear in `torch.distributed.checkpoint`'s format on disk."""

# `.metadata` says where each chunk lies with an instance of this class, which has no public name.
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo

__all__ = ["PICKLED_NAMES", "StorageInfo"]

PICKLED_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
}
"""Every name that a `.metadata` pickle uses besides dtypes and paths. PyTorch publishes no such list."""
