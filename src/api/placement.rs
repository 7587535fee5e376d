//! CPU placement: the cores that a job may use, and their division between workers and connector threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use core_affinity::CoreId;

use crate::Error;
use crate::base::random::create_rng;

/// With fewer cores than this, connectors share them with the workers.
const MIN_CORES_TO_RESERVE: usize = 4;

/// The core assigned to a connector's thread, returned by [`Context::pin`](crate::Context::pin).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pin(Option<usize>);

impl Pin {
    /// Pins the calling thread, and the threads that it spawns later. It has no effect if pinning is disabled.
    pub fn apply(self) {
        if let Some(id) = self.0
            && !core_affinity::set_for_current(CoreId { id })
        {
            log::warn!("could not pin a thread to core {id}; it runs unpinned");
        }
    }

    /// Returns the core id, or `None` if pinning is disabled.
    pub fn core(self) -> Option<usize> {
        self.0
    }
}

#[derive(Debug)]
pub(crate) struct Placement {
    /// One entry for each usable core. Workers are assigned from the front, and connectors from the back.
    cores: Vec<Pin>,
    connectors: AtomicUsize,
}

impl Placement {
    /// Reads the calling thread's affinity mask and the CPU quota.
    pub(crate) fn detect(configured: Option<&[usize]>, pinning: bool) -> Result<Self, Error> {
        let mask: Vec<_> = core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
        let quota = std::thread::available_parallelism().map_or(1, usize::from);
        let mut placement = Self::new(&mask, quota, configured, pinning)?;
        if configured.is_none() {
            // Jobs do not coordinate, so start at a random core to spread several jobs across the host.
            let first = create_rng().usize(..placement.cores.len());
            placement.cores.rotate_left(first);
        }
        Ok(placement)
    }

    fn new(mask: &[usize], quota: usize, configured: Option<&[usize]>, pinning: bool) -> Result<Self, Error> {
        let cores = match configured {
            Some([]) => {
                return Err(Error::config("the core list is empty; name at least one core"));
            }
            Some(configured) => {
                for (index, core) in configured.iter().enumerate() {
                    if !mask.contains(core) {
                        return Err(Error::config(format!("core {core} is not available; choose from {mask:?}")));
                    } else if configured[..index].contains(core) {
                        return Err(Error::config(format!("core {core} is in the core list twice")));
                    }
                }
                configured.iter().map(|&core| Pin(pinning.then_some(core))).collect()
            }
            None if pinning && quota == mask.len() => mask.iter().map(|&core| Pin(Some(core))).collect(),
            // Under a CPU quota, every container on the host has the same mask, and pinning would make
            // them all use the same cores.
            None => vec![Pin(None); quota],
        };
        Ok(Self { cores, connectors: AtomicUsize::new(0) })
    }

    pub(crate) fn cores(&self) -> usize {
        self.cores.len()
    }

    /// Returns the number of cores that connectors are assigned to, round-robin.
    fn get_connector_core_count(&self) -> usize {
        if self.cores() >= MIN_CORES_TO_RESERVE { self.cores() / 2 } else { self.cores() }
    }

    pub(crate) fn pin_connector(&self) -> Pin {
        let index = self.connectors.fetch_add(1, Ordering::Relaxed) % self.get_connector_core_count();
        self.cores[self.cores() - 1 - index]
    }

    /// Returns the cores available to workers, each with whether a worker may spin on it.
    pub(crate) fn get_worker_cores(&self) -> Vec<(Pin, bool)> {
        let free = self.cores() - self.connectors.load(Ordering::Relaxed).min(self.get_connector_core_count());
        let usable = if self.cores() >= MIN_CORES_TO_RESERVE { free } else { self.cores() };
        (0..usable).map(|index| (self.cores[index], index < free && self.cores() > 1)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker_cores(placement: &Placement) -> Vec<(Option<usize>, bool)> {
        placement.get_worker_cores().into_iter().map(|(pin, spin)| (pin.core(), spin)).collect()
    }

    #[test]
    fn a_quota_below_the_mask_turns_pinning_off_unless_cores_are_named() {
        let placement = Placement::new(&[0, 1, 2, 3], 2, None, true).unwrap();
        assert_eq!(worker_cores(&placement), [(None, true), (None, true)]);
        let placement = Placement::new(&[0, 1, 2, 3], 2, Some(&[3, 1]), true).unwrap();
        assert_eq!(worker_cores(&placement), [(Some(3), true), (Some(1), true)]);
    }

    #[test]
    fn connectors_reserve_at_most_half_of_four_or_more_cores() {
        let placement = Placement::new(&[4, 5, 6, 7], 4, None, true).unwrap();
        assert_eq!([(); 3].map(|()| placement.pin_connector().core()), [Some(7), Some(6), Some(7)]);
        assert_eq!(worker_cores(&placement), [(Some(4), true), (Some(5), true)]);
    }

    #[test]
    fn below_four_cores_workers_share_with_connectors_and_do_not_spin_there() {
        let placement = Placement::new(&[0, 1], 2, None, true).unwrap();
        assert_eq!(placement.pin_connector().core(), Some(1));
        assert_eq!(worker_cores(&placement), [(Some(0), true), (Some(1), false)]);
    }
}
