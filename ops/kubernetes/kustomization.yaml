# Kafka mode on Kubernetes: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [stages.yaml, autoscaler.yaml]
patches:
  - path: pod.yaml
    target: { kind: Deployment }
labels:
  - pairs: { app.kubernetes.io/name: snapshot-streams }
    includeSelectors: true
images:
  # Your build of ops/Dockerfile.
  - { name: snapshot-streams, newName: registry.example/snapshot-streams, newTag: "0.2.0" }
