//! What a model's remedies add to a decoding step of eight layers, on every back end.

use criterion::Criterion;
use kvrope::{Backend, Bound, Cache, DType, Device, Formats, Result, Rope, RopeMode};

/// Together their long caches are too large for a GPU's own.
const LAYERS: usize = 8;
const FORMATS: [&str; 3] = ["q4_0", "q4_0+hadamard=128", "q4_0+hadamard=128+balanced+exact"];

/// One layer's write and attention, for the last token of full sequences.
fn layer(device: &Device, formats: Formats, [batch, len]: [u64; 2]) -> Result<[Bound<'static>; 2]> {
    let cache = Cache::zeros(device, formats, [batch, len, 8, 128])?;
    let rope = device.rope(&Rope::new(RopeMode::Neox, 128, 5e5))?;
    let slots = |first: u64, count: u64| {
        let own = |sequence| (0..count).map(move |n| (sequence * len + first + n) as u32);
        device.tensor(&Vec::from_iter((0..batch).flat_map(own)), &[batch, count])
    };
    let heads = |tokens, count| device.zeros(DType::Bf16, &[batch, tokens, count, 128]);
    let (filler, kv, q, out) = (heads(48, 8)?, heads(1, 8)?, heads(1, 32)?, heads(1, 32)?);
    for first in [0, len - 48] {
        device.run(&cache.append(&filler, &filler, &slots(first, 48)?)?)?;
    }
    let (at, lengths) = (slots(len - 1, 1)?, vec![len as u32; batch as usize]);
    let lengths = device.tensor(&lengths, &[batch])?;
    let write = device.check(&cache.append(&kv, &kv, &at)?.rope(&at, &rope).queries(&q, &q))?;
    let attend = device.check(&cache.attend(&q, &out)?.lengths(&lengths))?;
    Ok([device.prepare(&write)?.bind(&write)?, device.prepare(&attend)?.bind(&attend)?])
}

fn bench(criterion: &mut Criterion, device: &Device) -> Result<()> {
    for shape @ [batch, len] in [[1, 256], [1, 32_768], [16, 4096]] {
        for format in FORMATS {
            let layers = (0..LAYERS).map(|_| layer(device, format.parse()?, shape));
            let layers = layers.collect::<Result<Vec<_>>>()?;
            for (call, name) in ["write", "attend"].into_iter().enumerate() {
                let name = format!("{}/{name}/{batch}x{len}/{format}", device.backend());
                criterion.bench_function(&name, |bencher| {
                    bencher.iter_custom(|steps| {
                        let start = std::time::Instant::now();
                        let all = (0..steps).flat_map(|_| &layers);
                        all.for_each(|layer| layer[call].launch().unwrap());
                        device.synchronize().unwrap();
                        start.elapsed()
                    });
                });
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for &backend in Backend::ALL.iter().filter(|&&backend| backend != Backend::Reference) {
        match Device::open(backend) {
            Ok(device) => bench(&mut criterion, &device)?,
            Err(error) => println!("skipped: {error}"),
        }
    }
    criterion.final_summary();
    Ok(())
}
