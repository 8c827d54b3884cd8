//! A small manager of a paged, quantised cache, whose attention is checked at every step against
//! plain lists of tokens.
//!
//! Requests join and leave. They share the pages of a common prefix and copy one before writing to
//! it, and each step they append draft tokens and keep only some.

use kvrope::{Cache, DType, Device, Format, Result, Tensor};

const PAGES: usize = 96;
const PAGE_SIZE: usize = 4;
const HEAD: usize = 64;
const DRAFTS: usize = 4;
const MOST_REQUESTS: usize = 6;
const LONGEST: usize = 48;

type Head = [f32; HEAD];

#[derive(Default)]
struct Request {
    pages: Vec<i32>,
    /// Each token's key and value, for the check. An engine would keep only the length.
    tokens: Vec<[Head; 2]>,
}

impl Request {
    fn slot(&self, position: usize) -> i32 {
        self.pages[position / PAGE_SIZE] * PAGE_SIZE as i32 + (position % PAGE_SIZE) as i32
    }

    fn plain_attention(&self, q: &Head) -> Head {
        let score = |k: &Head| q.iter().zip(k).map(|(q, k)| q * k).sum::<f32>();
        let weight = |k| (score(k) / (HEAD as f32).sqrt()).exp();
        let total: f32 = self.tokens.iter().map(|[k, _]| weight(k)).sum();
        let shares = Vec::from_iter(self.tokens.iter().map(|[k, v]| (weight(k) / total, v)));
        std::array::from_fn(|n| shares.iter().map(|(share, v)| share * v[n]).sum())
    }
}

struct Pool {
    cache: Cache<'static>,
    /// How many requests hold each page.
    holders: [u32; PAGES],
    copied_pages: usize,
}

impl Pool {
    fn list(&self, indices: impl IntoIterator<Item = i32>) -> Result<Tensor<'static>> {
        let indices = Vec::from_iter(indices);
        self.cache.device().tensor(&indices, &[indices.len() as u64])
    }

    fn take_page(&mut self) -> i32 {
        let page = self.holders.iter().position(|&count| count == 0).expect("a free page");
        self.holders[page] = 1;
        page as i32
    }

    /// A request that starts with the first `len` tokens of `other`. Nothing is copied.
    fn share(&mut self, other: &Request, len: usize) -> Request {
        let pages = other.pages[..len.div_ceil(PAGE_SIZE)].to_vec();
        pages.iter().for_each(|&page| self.holders[page as usize] += 1);
        Request { pages, tokens: other.tokens[..len].to_vec() }
    }

    /// Gives back the pages that hold none of the request's tokens.
    fn trim(&mut self, request: &mut Request) {
        for page in request.pages.drain(request.tokens.len().div_ceil(PAGE_SIZE)..) {
            self.holders[page as usize] -= 1;
        }
    }

    /// Appends `DRAFTS` of the tokens to each request, after copying the pages that they share.
    fn append(&mut self, batch: &mut [Request], drafts: &[[Head; 2]]) -> Result<()> {
        let (mut shared, mut own, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for (n, &token) in drafts.iter().enumerate() {
            let request = &mut batch[n / DRAFTS];
            let position = request.tokens.len();
            match request.pages.get_mut(position / PAGE_SIZE) {
                None => request.pages.push(self.take_page()),
                Some(page) if self.holders[*page as usize] > 1 => {
                    self.holders[*page as usize] -= 1;
                    shared.push(*page);
                    *page = self.take_page();
                    own.push(*page);
                }
                Some(_) => {}
            }
            slots.push(request.slot(position));
            request.tokens.push(token);
        }
        self.copied_pages += own.len();
        self.cache.move_pages(&self.list(shared)?, &self.list(own)?).run()?;

        let (device, shape) = (self.cache.device(), [slots.len(), 2, HEAD].map(|n| n as u64));
        let kv = device.tensor(drafts.as_flattened().as_flattened(), &shape)?;
        let (k, v) = (kv.narrow(1, 0, 1)?, kv.narrow(1, 1, 1)?);
        device.run(&self.cache.append(&k, &v, &self.list(slots)?)?)
    }

    /// Closes up the accepted drafts, and drops the others.
    fn accept(&mut self, batch: &mut [Request], mut is_kept: impl FnMut() -> bool) -> Result<()> {
        let (mut from, mut to) = (Vec::new(), Vec::new());
        for request in batch {
            let first = request.tokens.len() - DRAFTS;
            for (position, token) in (first..).zip(request.tokens.split_off(first)) {
                if position == first || is_kept() {
                    from.push(request.slot(position));
                    to.push(request.slot(request.tokens.len()));
                    request.tokens.push(token);
                }
            }
            self.trim(request);
        }
        self.cache.move_slots(&self.list(from)?, &self.list(to)?).run()
    }

    /// One query of each request, over all its tokens.
    fn attend(&self, batch: &[Request], queries: &[Head]) -> Result<Vec<f32>> {
        let (device, count, width) = (self.cache.device(), batch.len(), LONGEST / PAGE_SIZE);
        let entry = |n: usize| *batch[n / width].pages.get(n % width).unwrap_or(&-1);
        let table = self.list((0..count * width).map(entry))?;
        let table = table.reshape(&[count as u64, width as u64])?;
        let lengths = self.list(batch.iter().map(|request| request.tokens.len() as i32))?;
        let q = device.tensor(queries.as_flattened(), &[count as u64, 1, 1, HEAD as u64])?;
        let out = device.zeros(DType::F32, q.shape())?;
        device.run(&self.cache.attend(&q, &out)?.pages(&table).lengths(&lengths))?;
        out.to_vec()
    }
}

fn main() -> Result<()> {
    let (device, format) = (Device::best()?, Format::new(DType::Q8_0).hadamard(HEAD as u32));
    let cache = Cache::zeros(&device, format, [PAGES, PAGE_SIZE, 1, HEAD].map(|n| n as u64))?;
    let mut pool = Pool { cache, holders: [0; PAGES], copied_pages: 0 };
    let (mut batch, mut random) = (Vec::<Request>::new(), fastrand::Rng::with_seed(1));
    for step in 0..100 {
        if batch.len() < MOST_REQUESTS {
            let other = random.choice(&batch);
            let request = other.map(|other| pool.share(other, random.usize(..=other.tokens.len())));
            batch.push(request.unwrap_or_default());
        }
        let mut head = || std::array::from_fn(|_| 2.0 * random.f32() - 1.0);
        let drafts = Vec::from_iter((0..DRAFTS * batch.len()).map(|_| [head(), head()]));
        let queries = Vec::from_iter(batch.iter().map(|_| head()));
        pool.append(&mut batch, &drafts)?;
        pool.accept(&mut batch, || random.bool())?;

        let plain = batch.iter().zip(&queries).flat_map(|(request, q)| request.plain_attention(q));
        let is_right =
            plain.zip(pool.attend(&batch, &queries)?).all(|(a, b)| (a - b).abs() < 0.015);
        assert!(is_right, "the cache differs from the plain lists at step {step}");
        for mut request in batch.extract_if(.., |request| request.tokens.len() + DRAFTS > LONGEST) {
            request.tokens.clear();
            pool.trim(&mut request);
        }
    }
    let held: usize = batch.iter().map(|request| request.pages.len()).sum();
    assert_eq!(pool.holders.iter().sum::<u32>() as usize, held, "a page has leaked");
    println!("{} copied {} shared pages on write", device.info(), pool.copied_pages);
    Ok(())
}
