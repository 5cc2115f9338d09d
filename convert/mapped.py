from ..kernels.memory import MappedFile as MappedFile
