// How far two results are apart.

#pragma once

#include <cmath>
#include <vector>

namespace kvrope {

// Squared error over squared size, as in ggml's own tests.
inline double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
    double error = 0, size = 0;
    for (size_t i = 0; i < expected.size(); i++) {
        error += std::pow(found.at(i) - expected[i], 2);
        size += std::pow(expected[i], 2);
    }
    return error / size;
}

}  // namespace kvrope
