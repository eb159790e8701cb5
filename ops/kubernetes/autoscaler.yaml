# Scales the differs on their consumer lag. docs/deployment.md says how the metric gets here.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: streams-differ
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: streams-differ }
  minReplicas: 1
  maxReplicas: 4 # a feed's partitions; further differs would get none
  metrics:
    - type: External
      external:
        metric:
          name: streams_lag_rows
          selector:
            matchLabels: { role: differ }
        target: { type: AverageValue, averageValue: "200000" }
  # Each poll is a burst of lag, and each change of members a rebalance.
  behavior:
    scaleUp: { stabilizationWindowSeconds: 120 }
    scaleDown: { stabilizationWindowSeconds: 900 }
