"""These modules lower kernel ops to the WebGPU provider's operators. Activations and state are float32."""
