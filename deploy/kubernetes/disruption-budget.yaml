apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ddpm-prep
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ddpm-prep
