# Two prefill and two decode workers behind vllm-router. See docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - prefill.yaml
  - decode.yaml
  - router.yaml
configMapGenerator:
  - name: terrace
    files:
      - terrace.toml
images:
  - name: terrace
    newName: registry.example.com/terrace
    newTag: 0.1.0
  - name: terrace-router
    newName: registry.example.com/terrace-router
    newTag: 0.1.0
