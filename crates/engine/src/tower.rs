//! Takes images to the rows of a prompt. A tower is an encoder, which loads when the first image comes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use soliton_graph::encoder::{Shown, Tile, Tower};
use soliton_graph::{Grid, Picture, Placed};
use soliton_plan::encode::Device;

use crate::{Batcher, Error};

/// The most bytes of rows that are kept, in the host's memory, for images that may come again.
const CACHE_BYTES: usize = 512 << 20;

/// A tower's plan is for a power of two of patches, and at least this many. A larger image loads it again.
const LEAST_ROWS: usize = 4096;

pub type OpenDevice = Box<dyn Fn() -> Result<Box<dyn Device>, Error> + Send + Sync>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TowerStats {
    /// Those that were not in the cache.
    pub images: u64,
    /// What the tower took over the last, from its pixels to its rows.
    pub latest: Duration,
}

#[derive(Default)]
pub struct Towers {
    devices: OnceLock<Vec<OpenDevice>>,
    /// Held while an image is decoded and encoded, which bounds their memory. The cache never waits for it.
    loaded: Mutex<Option<Loaded>>,
    cache: Mutex<Cache>,
    stats: Mutex<TowerStats>,
}

struct Loaded {
    tower: Arc<Tower>,
    rows: usize,
    batcher: Batcher,
}

/// Each image's tiles, the last used first.
#[derive(Default)]
struct Cache(VecDeque<Vec<Arc<Picture>>>);

impl Cache {
    fn find(&mut self, shown: &Shown) -> Option<Vec<Arc<Picture>>> {
        let index = self.0.iter().position(|tiles| tiles[0].key == shown.tiles[0].key)?;
        self.0.make_contiguous()[..=index].rotate_right(1);
        self.0.front().cloned()
    }

    /// The newest stays, however large it is.
    fn add(&mut self, tiles: Vec<Arc<Picture>>, most_bytes: usize) {
        self.0.push_front(tiles);
        let totals = self.0.iter().scan(0, |total, tiles| {
            *total += tiles.iter().map(|tile| size_of_val(&tile.values[..])).sum::<usize>();
            Some(*total)
        });
        self.0.truncate(totals.take_while(|&total| total <= most_bytes).count().max(1));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Towers {
    /// Where a tower may run. It takes the first that has the memory. Only the first call counts.
    pub fn offer(&self, devices: Vec<OpenDevice>) {
        drop(self.devices.set(devices));
    }

    pub fn stats(&self) -> TowerStats {
        *lock(&self.stats)
    }

    /// The rows of a prompt's images. This blocks, and gives up between two images once they are not `wanted`.
    pub fn pictures(&self, images: &[Shown], wanted: &dyn Fn() -> bool) -> Result<Vec<Placed>, Error> {
        // All are looked for first, so that a new one evicts none that this prompt has.
        let cached: Vec<_> = images.iter().map(|shown| lock(&self.cache).find(shown)).collect();
        let mut placed = Vec::new();
        for (shown, cached) in images.iter().zip(cached) {
            let pictures = cached.map_or_else(|| self.encode(shown, wanted), Ok)?;
            placed
                .extend(shown.tiles.iter().zip(pictures).map(|(tile, picture)| Placed { start: tile.offset, picture }));
        }
        Ok(placed)
    }

    fn encode(&self, shown: &Shown, wanted: &dyn Fn() -> bool) -> Result<Vec<Arc<Picture>>, Error> {
        let mut loaded = lock(&self.loaded);
        if let Some(pictures) = lock(&self.cache).find(shown) {
            return Ok(pictures);
        } else if !wanted() {
            return Err(Error::Input("the request was cancelled".into()));
        }
        let samples = (shown.samples)().map_err(Error::Input)?;
        let (tower, rows) = (&shown.tower, shown.tiles[0].grid.patches());
        // The old one's memory goes first.
        loaded.take_if(|loaded| !Arc::ptr_eq(&loaded.tower, tower) || loaded.rows < rows);
        let loaded = match &mut *loaded {
            Some(loaded) => loaded,
            empty => empty.insert(self.load(tower, rows.next_power_of_two().max(LEAST_ROWS))?),
        };
        let start = Instant::now();
        let values = loaded.batcher.submit(samples)?.wait()?;
        let latest = start.elapsed();

        let picture = |(tile, values): (&Tile, Vec<f32>)| {
            let grid = tower.sections.map(|sections| Grid { columns: tile.grid.merged()[1], sections });
            let width = values.len() / tile.grid.squares();
            Arc::new(Picture { key: tile.key, values, width, grid, bidirectional: tower.bidirectional })
        };
        let pictures: Vec<_> = shown.tiles.iter().zip(values).map(picture).collect();
        lock(&self.cache).add(pictures.clone(), CACHE_BYTES);
        let mut stats = lock(&self.stats);
        *stats = TowerStats { images: stats.images + 1, latest };
        Ok(pictures)
    }

    fn load(&self, tower: &Arc<Tower>, rows: usize) -> Result<Loaded, Error> {
        let mut refusal = None;
        for open in self.devices.get().into_iter().flatten() {
            match open().and_then(|device| Batcher::start(device, &tower.graph, &*tower.weights, rows, Some(rows))) {
                Ok(batcher) => {
                    match refusal {
                        Some(reason) => tracing::warn!("the vision tower runs on {}, since {reason}", batcher.device()),
                        None => tracing::info!("loaded the vision tower on {}", batcher.device()),
                    }
                    return Ok(Loaded { tower: tower.clone(), rows, batcher });
                }
                Err(error @ Error::OutOfMemory(_)) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        Err(refusal.unwrap_or_else(|| Error::Device("this engine was given no device for a vision tower".into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_the_newest_that_fit_and_always_the_last() {
        let (mut cache, grid) = (Cache::default(), None);
        let mut add = |key: u8, numbers: usize| {
            let picture = Picture { key: [key; 32], values: vec![0.0; numbers], width: 1, grid, bidirectional: false };
            cache.add(vec![Arc::new(picture)], 40);
            Vec::from_iter(cache.0.iter().map(|tiles| tiles[0].key[0]))
        };
        assert_eq!([add(1, 4), add(2, 6), add(3, 3), add(4, 11)], [vec![1], vec![2, 1], vec![3, 2], vec![4]]);
    }
}
