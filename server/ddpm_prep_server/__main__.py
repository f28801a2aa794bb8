from ddpm_prep_server.cli import main

main(prog_name="ddpm-prep")
