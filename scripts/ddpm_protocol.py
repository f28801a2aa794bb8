"""`python scripts/ddpm_protocol.py --smoke [OPTIONS]` runs `ddpm-prep smoke [OPTIONS]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    try:
        from ddpm_prep_server.cli import main
    except ImportError as error:
        checkout = Path(__file__).resolve().parent.parent
        sys.exit(f"{error}. Install ddpm-prep first:\n\n    pip install '{checkout}[server]'")
    main(["smoke" if word == "--smoke" else word for word in sys.argv[1:]], prog_name="ddpm-prep")
