# Empty, so that there is no default token and applying it again erases nothing. The pods wait until
# it has the keys token, tls.crt and tls.key; docs/deployment.md has the command. A gated model
# also needs the key hf-token.
apiVersion: v1
kind: Secret
metadata:
  name: ddpm-prep
type: Opaque
