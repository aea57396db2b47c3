// For `ptxgym train examples/gelu.cu:gelu --range -8:8 --atol 1e-3`.
extern "C" __device__ float gelu(float x) {
    return 0.5f * x * (1.0f + erff(x * 0.70710678f));
}
