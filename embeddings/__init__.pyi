from .config import EmbeddingsConfig as EmbeddingsConfig
from .mba import attach_mba as attach_mba
from .plan import Table as Table
from .tables import Tables as Tables
