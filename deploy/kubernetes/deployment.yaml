# Stateless replicas, one for each GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ddpm-prep
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: ddpm-prep
  strategy:
    rollingUpdate:
      maxSurge: 0 # an extra pod would wait for a spare GPU
      maxUnavailable: 1
  # gRPC looks a name up at most every 30 seconds. Let clients find one pod before the next goes.
  minReadySeconds: 35
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ddpm-prep
    spec:
      # Or a Service named ddpm-prep-metrics would set DDPM_PREP_METRICS_PORT to a tcp:// URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35 # longer than --grace-seconds
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: server
          image: registry.example/ddpm-prep:cuda # your own build of the Dockerfile's cuda target
          args:
            - serve
            - --model=cifar10=google/ddpm-cifar10-32
          env:
            - { name: DDPM_PREP_LISTEN, value: "0.0.0.0:50051" }
            - { name: DDPM_PREP_HEALTH_PORT, value: "50052" }
            - { name: DDPM_PREP_METRICS_PORT, value: "9464" }
            - { name: DDPM_PREP_TLS_CERT, value: /tls/tls.crt }
            - { name: DDPM_PREP_TLS_KEY, value: /tls/tls.key }
            - name: DDPM_PREP_TOKEN
              valueFrom:
                secretKeyRef: { name: ddpm-prep, key: token }
            - name: HF_TOKEN # for gated models
              valueFrom:
                secretKeyRef: { name: ddpm-prep, key: hf-token, optional: true }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240 # 20 minutes to download and load the models
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "4"
            limits:
              memory: 16Gi # see docs/limits.md
              nvidia.com/gpu: 1
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: cache
          emptyDir: {}
        - name: tls
          secret:
            secretName: ddpm-prep
            defaultMode: 0440
            items:
              - { key: tls.crt, path: tls.crt }
              - { key: tls.key, path: tls.key }
