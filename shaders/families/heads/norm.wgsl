// What the norms of all lanes share.

var<workgroup> member_sums: array<vec4f, THREADS>;

// Squares below 2⁻¹²⁶ can vanish, which only shows beside an eps that is almost as small. So a head
// whose mean square is below `FAINT` is summed again, magnified. It has at most 2¹⁴ elements, which
// keeps each square below 2⁻⁵⁶ and so the magnified sum below 2¹⁰⁴, while the square of the least
// normal number becomes 2⁻⁹².
const FAINT = 0x1p-70f;
const MAGNIFIER = 0x1p80f;
