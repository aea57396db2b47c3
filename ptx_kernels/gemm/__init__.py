"""Matrix products, from a plain tiled kernel up to Hopper's tensor cores."""

from .choice import PRECISIONS, tiles_for
from .interface import Matmul, matmul
from .product import Product, add_product
