// What the codecs share. All of it is exact on any device, since it needs only integers and
// correctly rounded sums and products.
//
// Each other file here is the codec of one operand. That of single elements defines `encode_$op` if
// the operand is written and else `decode_$op`, between four values and the words that hold them.
// That of blocks defines `quantise_$op` or `from_codes_$op`. That of codes multiplies by `$scale`,
// which is 1 where the kernel applies the scales instead.

const MAGNITUDE = 0x7fffffffu;
const INFINITY = 0x7f800000u;

struct SmallFloat {
    mantissa_bits: u32,
    sign_bit: u32,
    // The f32 bits of the least normal number, and of what larger values become.
    least_normal: u32,
    ceiling: u32,
}

const F16 = SmallFloat(10, 15, 0x38800000, 0x47800000);
const E4M3 = SmallFloat(3, 7, 0x3c800000, 0x43e00000);

// Keeps the compiler from fusing the operation that made `x` with the one that uses it.
fn rounded(x: vec4f) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(x) ^ vec4u(params.operands[0].zero));
}

fn is_nan(x: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(x) & vec4u(MAGNITUDE)) > vec4u(INFINITY);
}

fn narrow(x: vec4f, format: SmallFloat) -> vec4u {
    return select(narrow_number(x, format), vec4u((1u << format.sign_bit) - 1), is_nan(x));
}

// Gives any code for a NaN.
fn narrow_number(x: vec4f, format: SmallFloat) -> vec4u {
    let dropped = 23 - format.mantissa_bits;
    let magnitude = min(abs(x), vec4f(bitcast<f32>(format.ceiling)));
    let binade = max(bitcast<vec4u>(magnitude) & vec4u(INFINITY), vec4u(format.least_normal));
    // Beside `anchor` times the binade, f32 has the format's spacing, so the sum does the rounding.
    // The product is exact, and so may be fused. The code is then the sum's lowest bits plus its
    // exponent, whose bias the anchor's own lowest bits cancel.
    let below_sign = vec4u((1u << format.sign_bit) - 1);
    let bias = (format.least_normal + (dropped << 23)) >> dropped;
    let anchor = bitcast<f32>(((127 + dropped) << 23) | ((0 - bias) & below_sign.x));
    let sum = bitcast<vec4u>(bitcast<vec4f>(binade) * anchor + magnitude);
    let code = sum + (sum >> vec4u(dropped));
    return (code & below_sign) | ((bitcast<vec4u>(x) >> vec4u(31 - format.sign_bit)) & ~below_sign);
}

// Gives the bits of the nearest bf16s in the upper halves of the words.
fn to_bf16(x: vec4f) -> vec4u {
    let bits = bitcast<vec4u>(x);
    // A tie carries into the upper half only if that is odd.
    let nearest = bits + 0x7fff + ((bits >> vec4u(16)) & vec4u(1));
    return select(nearest, vec4u(MAGNITUDE), is_nan(x));
}

// The even and the odd bytes of a word, in the upper bytes of two f16s each.
fn as_upper_bytes(bytes: u32) -> vec2u {
    return vec2u(bytes << 8, bytes) & vec2u(0xff00ff00);
}

// Gives four finite floats, each from the top of a word, as if they had f16's bias. It takes half the
// operations of `from_halves`, where that can't use the built-in.
fn from_short_floats(tops: vec4u, exponent_bits: u32, mantissa_bits: u32) -> vec4f {
    let mask = ((1u << (exponent_bits + mantissa_bits)) - 1) << (23 - mantissa_bits);
    let x = bitcast<vec4f>(((tops >> vec4u(8 - exponent_bits)) & vec4u(mask)) | vec4u(0x38000000));
    // A subnormal has a leading 1 to take off, and only for it is that the lesser.
    let magnitudes = min(x, 2 * x - 0x1p-14);
    return bitcast<vec4f>(bitcast<vec4u>(magnitudes) | (tops & vec4u(~MAGNITUDE)));
}

fn from_e4m3(bytes: u32) -> vec4f {
#if !exact_f16_builtins && !keeps_every_bit
    return from_short_floats(vec4u(bytes) << vec4u(24, 16, 8, 0), 4, 3) * 256;
#else
    // With one more bit of exponent, the f16 is 2⁸ too small. The code of all ones is NaN, and is the
    // only one that carries into the sign's place, from where it fills that bit.
    let codes = as_upper_bytes(bytes);
    let magnitudes = codes & vec2u(0x7f007f00);
    let carries = (magnitudes + 0x01000100) & vec2u(0x80008000);
    let halves = (codes ^ magnitudes) | ((magnitudes | carries) >> vec2u(1));
    return from_halves(halves.xyxy).xzyw * 256;
#end
}

// Gives each byte of a word, less `origin`.
fn from_bytes(bytes: u32, origin: f32) -> vec4f {
    // A compiler that knew the subtrahend could fold it into the product that follows.
    return vec4f(unpack4xU8(bytes)) - rounded(vec4f(origin));
}

fn from_halves(words: vec4u) -> vec4f {
#if exact_f16_builtins
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
#elif !keeps_every_bit
    // Half as many operations, which may change a NaN's payload and a zero's sign. With all of its
    // upper bits set, the exponent is 2¹¹² too large, and a subnormal has a leading 1 to take off.
    let shifted = bitcast<vec4u>(bitcast<vec4i>(words.xxyy << vec4u(16, 0, 16, 0)) >> vec4u(3));
    let large = (shifted | vec4u(0x70000000)) & vec4u(0xffffe000);
    let x = bitcast<vec4f>(large) * 0x1p-112;
    let least_normal = bitcast<vec4f>((large & vec4u(~MAGNITUDE)) | vec4u(F16.least_normal));
    return select(x, 2 * x - least_normal, abs(x) < abs(least_normal));
#else
    let codes = spread(words, 2);
    let code = codes & vec4u(0x7fff);
    // Adding the least normal's bits rebiases the exponent, one binade too high. A subnormal code
    // then reads as its value plus the least normal.
    let doubled = (code << vec4u(13)) + F16.least_normal;
    let subnormal = bitcast<vec4u>(bitcast<vec4f>(doubled) - bitcast<f32>(F16.least_normal));
    var bits = select(doubled - (1u << 23), subnormal, code < vec4u(0x400));
    bits = select(bits, bits | vec4u(INFINITY), code >= vec4u(0x7c00));
    return bitcast<vec4f>(bits | ((codes ^ code) << vec4u(16)));
#end
}

fn to_halves(x: vec4f) -> vec4u {
#if exact_f16_builtins
    return vec4u(pack2x16float(x.xy), pack2x16float(x.zw), 0, 0);
#else
    return pack(narrow(x, F16), 2);
#end
}
