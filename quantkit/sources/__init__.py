"""From any form of MODEL to a file: folders, the hub and the cache."""
