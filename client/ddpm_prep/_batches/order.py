from ddpm_prep._batches.request import BatchRequest as Order
from ddpm_prep._batches.request import Draw

__all__ = ["Draw", "Order"]
