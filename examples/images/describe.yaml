# Ten steps from an image file to a report on it. Branches run in parallel.
#
#   decode ─ small ─ hue, warmth, exposure ───────────────┐
#          ├ large ─ grey ─ lit-from, lit-side, lit-part ─┤
#          │       └ scene, which calls terrain ──────────┤
#          └ size ────────────────────────────────────────┴ report
#
#   batchyard serve examples/images
#   python examples/images/describe.py photo.jpg
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: describe}
spec:
  format: ensemble
  inputs: [{name: image, datatype: BYTES, shape: [batch]}]
  outputs: [{name: report, datatype: BYTES, shape: [batch]}]
  batching: {maxSize: 32}
  steps:
    - model: decode
      inputs: {image: image}
      outputs: {small: small, large: large, size: size}
    - {model: grey, inputs: {pixels: large}, outputs: {grey: grey}}
    - {model: hue, inputs: {pixels: small}, outputs: {scores: hue}}
    - {model: warmth, inputs: {pixels: small}, outputs: {scores: warmth}}
    - {model: exposure, inputs: {pixels: small}, outputs: {scores: exposure}}
    - {model: lit-from, inputs: {pixels: grey}, outputs: {scores: lit-from}}
    - {model: lit-side, inputs: {pixels: grey}, outputs: {scores: lit-side}}
    - {model: lit-part, inputs: {pixels: grey}, outputs: {scores: lit-part}}
    - {model: scene, inputs: {pixels: large}, outputs: {scores: scene}}
    - model: report
      inputs:
        size: size
        hue: hue
        warmth: warmth
        exposure: exposure
        lit-from: lit-from
        lit-side: lit-side
        lit-part: lit-part
        scene: scene
      outputs: {report: report}
