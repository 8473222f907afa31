//! Shares a host's pace controller. The write that stores it also updates the gate's allowance.

use super::scripts;
use crate::{
    attempt::Observer,
    limit::{
        hosts::Hosts,
        pace::{Controller, Effect},
        settings::LimitValues,
    },
    store::{
        Call, Fleet,
        replica::{Replica, Shared},
    },
    util::{Handle, host::Host},
};

#[derive(Clone)]
pub(in crate::limit) struct SharedPace {
    hosts: Handle<Hosts>,
    host: Host,
}

impl SharedPace {
    pub(in crate::limit) fn new(hosts: &Handle<Hosts>, host: &Host) -> Self {
        Self {
            hosts: hosts.clone(),
            host: host.clone(),
        }
    }
}

impl Shared for SharedPace {
    type Machine = Controller;

    fn fleet(&self) -> Option<&Fleet> {
        self.hosts.fleet.as_ref()
    }

    fn with_replica<R>(
        &self,
        act: impl FnOnce(&mut Replica<Controller>, &LimitValues) -> R,
    ) -> Option<R> {
        self.hosts
            .change(&self.host, |state| act(&mut state.controller, &state.limit))
    }

    fn offer(&self, controller: &Controller, _: &Fleet) -> Call {
        scripts::publish(&self.host, controller.allowance())
    }

    fn synced(&self) {
        let told = self.hosts.change(&self.host, |state| {
            let observers = state.member().observers.upgrade();
            (state.news(Effect::default()), observers)
        });
        if let Some((news, observers)) = told {
            news.announce(&self.host);
            observers.on_pace(&news.pace);
        }
    }
}
