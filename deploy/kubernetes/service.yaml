# Headless, so that DNS lists every ready pod and each client spreads its calls over them. A cluster
# IP would tie a client's one connection to one pod.
apiVersion: v1
kind: Service
metadata:
  name: ddpm-prep
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: ddpm-prep
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
